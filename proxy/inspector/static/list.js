// The list of requests, grouped by conversation. The conversation with the latest request comes first.

import { element, span } from "./dom.js";
import { activity, clock, counted, duration } from "./words.js";

export const flag = ({ label, fatal }) => span(fatal ? "flag fatal" : "flag", label);

/** `rows` are newest first. The list is one stop of the Tab key, which leads to the `current` row. */
export function listView(rows, current, namesModels) {
  const tabStop = rows.includes(current) ? current : rows[0];
  const groups = Map.groupBy(rows, (row) => row.conversation ?? `refused ${row.id}`);
  return [...groups].map(([key, members]) => {
    const topic = members.at(-1).topic;
    const items = members.map((row) => {
      const attributes = { href: `#${row.id}`, "aria-current": row === current && "true", tabindex: row === tabStop ? 0 : -1 };
      return element("li", { "data-key": row.id }, element("a", attributes, row.status === "refused" ? refusalRow(row, namesModels) : turnRow(row, topic, namesModels)));
    });
    const heading = topic != null && element("h2", { title: topic }, span("clipped", topic || "(no text)"), span("quiet", counted(members.length, "request")));
    return element("section", { "data-key": key }, heading, element("ol", {}, items));
  });
}

const line = (kind, ...children) => span(`clipped ${kind}`, children);

function footer(row, ...facts) {
  const text = [`#${row.id}`, clock(row.time), ...facts].filter(Boolean).join(" · ");
  return span("facts", span("quiet", text), row.problems.map(flag));
}

function refusalRow(row, namesModel) {
  return [line("", row.problems[0].text), line("quiet", `POST ${row.path}`), namesModel && row.model && line("quiet", row.model), footer(row, row.count > 1 && `${row.count} times`)];
}

/** What the model answered, and below that what it answered to, unless the heading already says so. */
function turnRow(row, topic, namesModel) {
  const running = row.status === "running";
  const more = row.call_count > 1 && span("quiet", `${row.call_count} calls: `);
  const nothing = running ? "…" : "(no answer)";
  const repairs = row.repair_count ? counted(row.repair_count, "repair") : "";
  return [
    row.call_count ? line("code", more, row.first_call) : line(row.first_text ? "" : "quiet", row.first_text || nothing),
    (row.speaker !== "user" || row.said !== topic) && line("quiet", `after ${row.speaker}: ${row.said}`),
    namesModel && line("quiet", row.model),
    footer(row, row.choice ? `choice ${row.choice + 1}` : "", duration(row.seconds), repairs),
    running && line("running", activity(row)),
  ];
}

/** The arrow keys, Home and End move from row to row. `open` gets the link that they lead to. */
export function moveByKeys(list, open) {
  list.addEventListener("keydown", (event) => {
    const links = [...list.querySelectorAll("a")];
    const at = links.indexOf(event.target);
    const link = links[{ ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: links.length - 1 }[event.key]];
    if (!link || event.altKey || event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    link.focus();
    open(link);
  });
}
