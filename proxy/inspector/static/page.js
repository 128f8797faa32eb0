// Everything from a user, a tool or the model enters the page through `element`, as text.

const byId = (id) => document.getElementById(id);
const seconds = (value) => (value == null ? "–" : `${value.toFixed(2)} s`);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const pre = (...children) => element("pre", {}, children);
const note = (text, className = "") => element("p", { className }, text);
const section = (title, ...children) => element("section", {}, element("h2", {}, title), children);
const folded = (title, ...children) => element("details", {}, element("summary", {}, title), children);
const pair = (...sides) =>
  element("div", { className: "pair" }, sides.map(([label, text]) => element("div", {}, element("small", {}, label), pre(text))));

async function fetched(path, body) {
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, body && { method: "POST", body: JSON.stringify(body) });
  const data = await response.json();
  if (!response.ok) throw new Error(data.error.message);
  return data;
}

function rawStream(spans, overruled = []) {
  let at = 0;
  const parts = spans.map(({ kind, text }) => {
    const characters = [...text]; // the server counts code points
    const start = at;
    const pieces = [];
    at += characters.length;
    let done = 0;
    for (const [from, to, title] of overruled.filter(([from, to]) => from < at && to > start)) {
      pieces.push(characters.slice(done, Math.max(from - start, 0)).join(""));
      done = to - start;
      pieces.push(element("span", { className: "overruled", title }, characters.slice(Math.max(from - start, 0), done).join("")));
    }
    return element("span", { className: kind }, pieces, characters.slice(done).join(""));
  });
  const legend = ["text", "reasoning", "call", "marker", "overruled"].map((kind) => element("span", { className: kind }, kind));
  return section("Raw stream", element("p", { className: "legend" }, legend), pre(parts));
}

function parsedView({ spans, overruled, calls, repairs }) {
  const repairView = ({ kind, detail, before, after }, index) => [
    element("p", {}, element("b", { className: "kind" }, kind), ` ${detail}`),
    before != null && before !== repairs[index + 1]?.before && pair(["before", before], ["after", after]),
  ];
  return [
    rawStream(spans, overruled),
    section("Calls", calls.length ? calls.map((call) => pre(call)) : note("None.")),
    section("Repairs", repairs.length ? repairs.map(repairView) : note("None.")),
    overruled?.length ? section("Where the constraint overruled the model", pre(overruled.map(([, , detail]) => detail).join("\n"))) : "",
  ];
}

function facts(trace) {
  const decodeSeconds = trace.seconds - trace.first_seconds;
  const listed = {
    [`request ${trace.id}`]: trace.status,
    "prompt tokens": `${trace.prompt_tokens} of ${trace.context_size}`,
    "from the cache": trace.cached_tokens,
    generated: trace.completion_tokens,
    "model passes": trace.passes || "–",
    "first token": seconds(trace.first_seconds),
    total: seconds(trace.seconds),
    "tokens/s": trace.completion_tokens > 1 && decodeSeconds > 0.01 ? ((trace.completion_tokens - 1) / decodeSeconds).toFixed(1) : "–",
  };
  return element("dl", {}, Object.entries(listed).map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))));
}

function contextView({ context, prompt_tokens: max, cached_tokens: cached, divergence }) {
  const rows = context.map(([name, value]) => [element("span", {}, name), element("span", {}, value), element("progress", { max, value, ariaLabel: name })]);
  return [
    section("Where the context went, in estimated tokens", element("div", { className: "shares" }, rows)),
    section(
      "Cache",
      note(`${cached} of ${max} tokens came from the cache, and ${max - cached} were prefilled.`),
      divergence && [
        note(`The prompt diverged from request ${divergence.from} after:`),
        pre(divergence.shared),
        pair(["then", divergence.then], ["now", divergence.now]),
      ],
    ),
  ];
}

function caseView(line) {
  const text = element("textarea", { rows: 6, value: line, spellcheck: false, ariaLabel: "The case" });
  const onclick = () => {
    const href = URL.createObjectURL(new Blob([`${text.value}\n`]));
    element("a", { href, download: "case.jsonl" }).click();
    URL.revokeObjectURL(href);
  };
  return [
    folded("The case, to edit before saving", note("It expects what the parser gives now. Correct that, and run: toolcall-proxy bench parsers --cases case.jsonl"), text),
    element("p", {}, element("button", { onclick }, "Save as case")),
  ];
}

function exportView({ id, exportable, start_is_kept: whole }) {
  const link = element("a", { href: `inspector/requests/${id}/run.jsonl`, download: "run.jsonl" }, "Export the conversation");
  const lost = whole ? "" : " Its first requests are no longer kept.";
  return exportable ? element("p", {}, link, ` for: toolcall-proxy bench replay run.jsonl MODEL.${lost}`) : "";
}

// What the detail pane and the list were last drawn from. A poll that changes nothing redraws nothing,
// so that the selection and the focus stay where they are.
let shown = "";
let listed = "";

async function showDetail(summary) {
  const state = JSON.stringify(summary);
  if (state === shown) return;
  const trace = await fetched(`inspector/requests/${summary.id}`);
  const detail = byId("detail");
  const open = [...detail.querySelectorAll("details")].map((fold) => fold.open);
  const parts = [facts(trace), parsedView(trace), contextView(trace), exportView(trace), folded("Rendered prompt", pre(trace.prompt)), caseView(trace.case)];
  detail.replaceChildren(...parts.flat());
  detail.querySelectorAll("details").forEach((fold, index) => (fold.open = open[index]));
  shown = state;
}

function listItem(request, current) {
  const time = new Date(request.time * 1000).toLocaleTimeString();
  const about = [time, request.call_names.join(", ") || request.status, request.repair_count && `${request.repair_count} repaired`];
  const link = element(
    "a",
    { href: `#${request.id}`, ariaCurrent: current ? "true" : null },
    element("span", {}, request.title || "(empty)"),
    element("small", {}, about.filter(Boolean).join(" · ")),
  );
  return element("li", {}, link);
}

async function refresh() {
  const inPlayground = location.hash === "#playground";
  byId("requests-view").hidden = inPlayground;
  byId("playground-view").hidden = !inPlayground;
  document.querySelectorAll("nav a").forEach((link, index) => (link.ariaCurrent = inPlayground === Boolean(index) ? "page" : null));
  try {
    const server = await fetched("inspector/requests");
    byId("server").textContent = `${server.model} · ${server.device} · ${server.format}`;
    if (!byId("format").length) {
      byId("format").append(...server.formats.map((name) => element("option", { selected: name === server.format }, name)));
    }
    const current = server.requests.find((request) => `#${request.id}` === location.hash) ?? server.requests[0];
    const items = server.requests.map((request) => listItem(request, request === current));
    const state = items.map((item) => item.outerHTML).join();
    if (state !== listed) byId("list").replaceChildren(...items);
    listed = state;
    if (current && !inPlayground) await showDetail(current);
    if (!current) {
      shown = "";
      byId("detail").replaceChildren(note(server.tracing ? "No request yet. Send one from a client or the playground." : "Traces are off (--traces 0)."));
    }
  } catch (error) {
    byId("server").replaceChildren(element("span", { className: "problem" }, `No answer from the server: ${error.message}`));
  }
}

function onSubmit(id, work) {
  byId(id).addEventListener("submit", async (event) => {
    const button = event.target.querySelector("button");
    event.preventDefault();
    button.disabled = true;
    byId("result").replaceChildren(note("Working…"));
    try {
      byId("result").replaceChildren(...(await work()));
    } catch (error) {
      byId("result").replaceChildren(note(error.message, "problem"));
    }
    button.disabled = false;
  });
}

function tools() {
  try {
    return [JSON.parse(byId("tools").value.trim() || "[]")].flat();
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}

onSubmit("ask", async () => {
  const messages = [{ role: "user", content: byId("prompt").value }];
  const reply = await fetched("v1/chat/completions", { messages, tools: tools(), tool_choice: byId("choice").value, max_tokens: 4096 });
  return [section("Answer", pre(JSON.stringify(reply.choices[0].message, null, 2)), element("a", { href: "#requests" }, "See the raw stream"))];
});

onSubmit("paste", async () => {
  const body = { format: byId("format").value, tools: tools(), output: byId("output").value, prompt_end: byId("prompt-end").value };
  return parsedView(await fetched("inspector/parse", body));
});

addEventListener("hashchange", refresh);
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, 700));
}
