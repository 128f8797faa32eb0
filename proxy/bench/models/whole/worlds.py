"""The simulated tools of our own tasks: a shop, an office, a project's files and some servers.

Each public method of a world is a tool. Its docstring and its annotations are what the model reads.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field, TypeAdapter, ValidationError, validate_call

from proxy.bench.models.whole.task import State
from proxy.support.client import Json

_Tool = TypeVar("_Tool", bound=Callable[..., Any])
_ADVICE = (
    "Use the tools to do what the user asks, and then report briefly. Never make up a value: if you "
    "cannot look it up, ask the user."
)


class _ToolError(Exception):
    """The model gets its message as the tool's result."""


class _Words:
    """Free text, such as an email's. A solution gives only the words that it must contain."""

    def __init__(self, text: str) -> None:
        self._words = set(re.findall(r"\w+", text.casefold()))

    def __eq__(self, other: object) -> bool:
        """The solution's value stands on the left."""
        return isinstance(other, _Words) and self._words <= other._words

    def __hash__(self) -> int:
        return 0


def _action(tool: _Tool) -> _Tool:
    """Marks a tool that is meant to change something."""
    vars(tool)["is_action"] = True
    return tool


def _find(table: dict[str, Any], key: str, what: str) -> Any:
    if key not in table:
        raise _ToolError(f"there is no {what} {key!r}")
    return table[key]


class World:
    """`_state` holds all that the tools can change."""

    role: ClassVar[str]

    def __init__(self) -> None:
        self._state: State = {}

    @classmethod
    def system(cls) -> str:
        return f"{cls.role} {_ADVICE}"

    @classmethod
    def names(cls, *, only_actions: bool = False) -> list[str]:
        tools = {name: each for name, each in vars(cls).items() if callable(each)}
        public = [name for name in tools if not name.startswith("_")]
        return [name for name in public if not only_actions or hasattr(tools[name], "is_action")]

    @classmethod
    def tools(cls) -> list[Json]:
        tools = []
        for name in cls.names():
            method = getattr(cls(), name)
            schema = TypeAdapter(method).json_schema()
            for parameter in schema["properties"].values():
                del parameter["title"]
            function = {"name": name, "description": method.__doc__, "parameters": schema}
            tools.append({"type": "function", "function": function})
        return tools

    def call(self, name: str, /, *args: Any, **arguments: Any) -> str:
        try:
            result = validate_call(getattr(self, name))(*args, **arguments)
        except ValidationError as error:
            faults = (f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
            return f"Error: invalid arguments: {'; '.join(faults)}"
        except _ToolError as error:
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result)

    def state(self) -> State:
        return dict(self._state)

    def _add(self, kind: str, identity: str, value: Any) -> None:
        """A second email to one address, say, is a place of its own."""
        count = sum(key.startswith(f"{kind} {identity} #") for key in self._state)
        self._state[f"{kind} {identity} #{count + 1}"] = value


_OrderId = Annotated[int, Field(description="The order's number.")]


class Shop(World):
    role = "You work in the customer service of a furniture shop."
    _CUSTOMERS: ClassVar = {
        "ana@example.com": {"name": "Ana Silva", "order_ids": [5012]},
        "tom@example.com": {"name": "Tom Berger", "order_ids": [5044]},
        "mei@example.com": {"name": "Mei Lin", "order_ids": [5061, 5078]},
        "omar@example.com": {"name": "Omar Haddad", "order_ids": [5090]},
    }
    _ORDERS: ClassVar[dict[str, Json]] = {
        "5012": {"sku": "LAMP-2", "total": 49, "status": "shipped", "tracking_number": "TRK-88213"},
        "5044": {"sku": "DESK-9", "total": 320, "status": "open"},
        "5061": {"sku": "STOOL-4", "total": 54, "status": "delivered"},
        "5078": {"sku": "CHAIR-1", "total": 135, "status": "open"},
        "5090": {"sku": "RUG-7", "total": 89, "status": "shipped", "tracking_number": "TRK-10457"},
    }
    _PRODUCTS: ClassVar = {
        "LAMP-2": {"name": "Arc lamp", "material": "brass", "in_stock": 14},
        "DESK-9": {"name": "Standing desk", "material": "walnut", "in_stock": 3},
        "STOOL-4": {"name": "Bar stool", "material": "beech", "in_stock": 27},
        "CHAIR-1": {"name": "Reading chair", "material": "linen", "in_stock": 0},
        "RUG-7": {"name": "Round rug", "material": "jute", "in_stock": 41},
    }
    _PARCELS: ClassVar = {
        "TRK-88213": {"city": "Leipzig", "days_left": 2},
        "TRK-10457": {"city": "Antwerp", "days_left": 6},
    }

    def find_customer(self, email: Annotated[str, Field(description="An email address.")]) -> Any:
        """Find a customer's name and orders."""
        return _find(self._CUSTOMERS, email.lower(), "customer")

    def get_order(self, order_id: _OrderId) -> Any:
        """Get an order's product code (sku), total, status and tracking number."""
        order = _find(self._ORDERS, str(order_id), "order")
        return order | {"status": self._state.get(f"status {order_id}", order["status"])}

    def get_product(self, sku: Annotated[str, Field(description="From an order.")]) -> Any:
        """Get a product's name, material and stock."""
        return _find(self._PRODUCTS, sku, "product")

    def track_parcel(
        self, tracking_number: Annotated[str, Field(description="From an order.")]
    ) -> Any:
        """Find where a parcel is."""
        if tracking_number not in self._PARCELS:
            raise _ToolError("unknown tracking number; get_order gives an order's tracking number")
        return self._PARCELS[tracking_number]

    @_action
    def cancel_order(self, order_id: _OrderId) -> str:
        """Cancel an order."""
        if (status := self.get_order(order_id)["status"]) != "open":
            raise _ToolError(f"order {order_id} cannot be cancelled, since it is already {status}")
        self._state[f"status {order_id}"] = "cancelled"
        return f"Order {order_id} is cancelled."

    @_action
    def refund(
        self, order_id: _OrderId, amount: Annotated[float, Field(description="In euros.")]
    ) -> str:
        """Pay money back for an order."""
        if amount > (total := self.get_order(order_id)["total"]):
            raise _ToolError(f"the amount is more than the order's total of {total}")
        self._add("refund", str(order_id), amount)
        return f"Refunded {amount:g} euros."


_Date = Annotated[str, Field(description="As YYYY-MM-DD.")]


class Office(World):
    role = "You are an office assistant. Today is Monday, 2026-03-09."
    _CONTACTS: ClassVar = {
        "Priya Nair": {"email": "pnair@example.org", "phone": "555-0142", "city": "Oslo"},
        "Jonas Weber": {"email": "jw@example.org", "phone": "555-0177", "city": "Porto"},
        "Sam Okafor": {"email": "okafor@example.org", "phone": "555-0119", "city": "Lagos"},
        "Sam Reyes": {"email": "reyes@example.org", "phone": "555-0163", "city": "Quito"},
    }
    _WEATHER: ClassVar = {
        "Oslo": {"sky": "snow", "celsius": -4},
        "Porto": {"sky": "fog", "celsius": 13},
        "Lagos": {"sky": "thunderstorms", "celsius": 31},
        "Quito": {"sky": "drizzle", "celsius": 17},
    }
    _EVENTS: ClassVar = {
        "ev-31": ("2026-03-09", "14:00", "Budget review with Priya Nair"),
        "ev-47": ("2026-03-10", "09:30", "Dentist"),
        "ev-52": ("2026-03-11", "11:00", "Interview with Jonas Weber"),
        "ev-58": ("2026-03-11", "16:00", "Fire drill"),
    }

    def find_contact(self, name: Annotated[str, Field(description="A part is enough.")]) -> Any:
        """Find a person's email address, phone number and city."""
        found = [{"name": k} | v for k, v in self._CONTACTS.items() if name.lower() in k.lower()]
        if not found:
            raise _ToolError(f"nobody is called {name!r}")
        return found

    def get_weather(self, city: str) -> Any:
        """Get the present weather in a city."""
        return _find(self._WEATHER, city.partition(",")[0].title(), "city")

    def list_events(self, date: _Date) -> Any:
        """List the calendar's events on one day."""
        return [
            {"event_id": id, "time": time, "title": title}
            for id, (day, time, title) in self._EVENTS.items()
            if day == date and f"deleted {id}" not in self._state
        ]

    @_action
    def create_event(
        self, title: str, date: _Date, time: Annotated[str, Field(description="As HH:MM.")]
    ) -> str:
        """Add an event to the calendar."""
        if not re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d", f"{date} {time}"):
            raise _ToolError("the date must be YYYY-MM-DD, and the time HH:MM")
        if any(event["time"] == time for event in self.list_events(date)):
            raise _ToolError(f"{time} is taken on that day")
        self._add("event", f"{date} {time}", _Words(title))
        return "The event is in the calendar."

    @_action
    def delete_event(self, event_id: Annotated[str, Field(description="From list_events.")]) -> str:
        """Remove an event from the calendar."""
        if event_id not in self._EVENTS:
            raise _ToolError(f"there is no event {event_id!r}; list_events gives the ids")
        self._state[f"deleted {event_id}"] = True
        return "The event is removed."

    @_action
    def send_email(
        self, to: Annotated[str, Field(description="An email address.")], subject: str, body: str
    ) -> str:
        """Send an email."""
        if to not in (contact["email"] for contact in self._CONTACTS.values()):
            raise _ToolError(f"{to!r} is not a known address; find_contact gives a person's")
        self._add("email", to, _Words(f"{subject} {body}"))
        return "The email is sent."


class Project(World):
    role = "You are a coding agent in a small project. Paths are relative to its folder."
    _FILES: ClassVar = {
        "README.md": "# Tally\n\nTally counts teh words in a file.\nIts settings are in app.ini.",
        "VERSION": "1.4.2",
        "app.ini": "[server]\nport = 8125\ndebug = true\nlog = logs/last.log",
        "docs/todo.txt": "write the manual\nadd a licence\nfix the parser",
        "logs/last.log": "started\nERROR disk quota exceeded\nstopped",
        "src/main.py": "from util import add\n\nRETRIES = 3\n\nprint(add(1, 2))",
        "src/util.py": "def add(a, b):\n    return a - b",
        "scratch.tmp": "0000",
    }

    def __init__(self) -> None:
        self._state = dict(self._FILES)

    def list_files(self) -> Any:
        """List the paths of all files."""
        return sorted(self._state)

    def read_file(self, path: str) -> str:
        """Read a file."""
        if (path := path.removeprefix("./")) not in self._state:
            similar = [other for other in self._state if other.endswith(f"/{path}")]
            hint = f"; did you mean {similar[0]!r}?" if similar else ""
            raise _ToolError(f"there is no file {path!r}{hint}")
        return str(self._state[path])

    def search_files(self, text: str) -> Any:
        """Find the files that contain a text."""
        return [path for path, content in self._state.items() if text.lower() in content.lower()]

    @_action
    def write_file(self, path: str, content: str) -> str:
        """Create a file, or replace all of its content."""
        self._state[path.removeprefix("./")] = content.rstrip()
        return f"Wrote {path}."

    @_action
    def replace_text(
        self,
        path: str,
        old: Annotated[str, Field(description="The exact text, which must occur once.")],
        new: str,
    ) -> str:
        """Replace a piece of a file."""
        if (count := (content := self.read_file(path)).count(old)) != 1:
            raise _ToolError(f"the old text occurs {count} times; read the file to see its text")
        return self.write_file(path, content.replace(old, new))

    @_action
    def append_line(self, path: str, line: str) -> str:
        """Add a line at the end of a file."""
        return self.write_file(path, f"{self.read_file(path)}\n{line.strip()}")

    @_action
    def delete_file(self, path: str) -> str:
        """Delete a file."""
        self.read_file(path)
        del self._state[path.removeprefix("./")]
        return f"Deleted {path}."


class Servers(World):
    role = "You look after a company's servers."
    _SERVICES: ClassVar = {
        "web": ("running", "GET /index 200"),
        "billing": ("crashed", "FATAL certificate expired"),
        "search": ("running", "indexed 7300 pages"),
        "mailer": ("running", "WARNING queue has 912 messages"),
    }
    _JOBS: ClassVar = {"job-7": (2, "exported 4180 rows"), "job-9": (4, "archived 263 files")}
    """How often each job is still running when it is asked for, and its outcome."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: Counter[str] = Counter()

    def list_services(self) -> Any:
        """List the services, each with its status."""
        return {
            name: "running" if f"restart {name} #1" in self._state else status
            for name, (status, _) in self._SERVICES.items()
        }

    def read_log(self, service: str) -> str:
        """Read the last line of a service's log."""
        if service not in self._SERVICES:
            raise _ToolError(f"there is no service {service!r}; list_services gives their names")
        return self._SERVICES[service][1]

    def get_job(self, job_id: Annotated[str, Field(description="Such as job-1.")]) -> Any:
        """Wait a few seconds for a job, and get its status. Call it again while the job is running."""
        polls, outcome = _find(self._JOBS, job_id, "job")
        self._calls[job_id] += 1
        if self._calls[job_id] <= polls:
            return {"status": "running"}
        return {"status": "done", "outcome": outcome}

    @_action
    def restart_service(self, service: str) -> str:
        """Restart a service."""
        self.read_log(service)
        self._calls[service] += 1
        if service == "mailer" and self._calls[service] == 1:
            raise _ToolError("the request timed out, and nothing was restarted; try again")
        self._add("restart", service, True)
        return f"{service} is running again."

    @_action
    def scale_service(self, service: str, replicas: int) -> str:
        """Set how many copies of a service run."""
        self.read_log(service)
        if service == "search":
            raise _ToolError("permission denied: only an administrator may scale search")
        self._state[f"replicas {service}"] = replicas
        return f"{service} now has {replicas} replicas."


WORLDS = {world.__name__.lower(): world for world in (Shop, Office, Project, Servers)}
