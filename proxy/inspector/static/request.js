// One request, in a pane of its own: first what went wrong, then its figures, output and prompt.

import { element, folded, paragraph, pre, render, section, span } from "./dom.js";
import { flag } from "./list.js";
import { outputView } from "./output.js";
import { promptView } from "./prompt.js";
import { fetched } from "./server.js";
import { activity, clock, duration, number } from "./words.js";

/**
 * Owns what one pane shows. The output is fetched whenever the request's row has changed. The prompt
 * costs the server more, so it is fetched only when it can have changed, and nothing waits for it.
 * An answer that comes after the pane has moved on is dropped.
 */
export class RequestPane {
  #node;
  #shown = {};

  constructor(node) {
    this.#node = node;
  }

  /** Show something that is no request. */
  showInstead(...children) {
    this.#shown = {};
    render(this.#node, element("div", { "data-key": "other" }, children));
  }

  async show(row, server) {
    const key = `${server.started} ${row.id}`;
    const shown = (this.#shown = this.#shown.key === key ? this.#shown : { key });
    const state = JSON.stringify(row);
    if (state !== shown.state) {
      shown.output = await fetched(`inspector/requests/${row.id}/output`);
      shown.state = state;
      this.#draw(shown);
    }
    const promptState = `${row.prompt_tokens} ${row.cached_tokens} ${row.status} ${row.queued_seconds}`;
    if (row.status !== "refused" && promptState !== shown.promptState && !shown.isFetching) {
      this.#fetchPrompt(shown, row.id, promptState);
    }
  }

  async #fetchPrompt(shown, id, state) {
    shown.isFetching = true;
    try {
      shown.prompt = await fetched(`inspector/requests/${id}`);
      shown.promptState = state;
      this.#draw(shown);
    } catch {
      // The next poll tries again, or else says that the request or the server has gone.
    }
    shown.isFetching = false;
  }

  #draw(shown) {
    if (shown !== this.#shown) return;
    const { key, output, prompt } = shown;
    const body = output.status === "refused" ? refusalView(output) : [figures(output), inputView(output), outputView(output), prompt?.prompt && promptView(prompt)];
    render(this.#node, element("div", { "data-key": key }, heading(output), problemsView(output), body));
  }
}

function heading(request) {
  const about = [`POST ${request.path}`, request.model, clock(request.time), request.choice && `choice ${request.choice + 1}`, request.request_id];
  return [
    element("h2", {}, element("a", { href: `#${request.id}` }, `Request ${request.id}`), " ", span("status", statusText(request))),
    paragraph("quiet", about.filter(Boolean).join(" · ")),
    request.status === "running" && request.stage === "prefill" && element("progress", { max: request.to_evaluate, value: request.evaluated, "aria-label": "Prefill" }),
  ];
}

function statusText(request) {
  if (request.status === "running") return activity(request);
  if (request.stop_string) return `ended at the stop string ${JSON.stringify(request.stop_string)}`;
  return { stop: "ended in text", tool_calls: "ended in a call", length: "cut off" }[request.status] ?? request.status;
}

function problemsView({ problems }) {
  return problems.length > 0 && element("ul", { class: "problems", "aria-label": "What went wrong" }, problems.map((problem) => element("li", {}, flag(problem), " ", problem.text)));
}

/** Each figure is a name and a value. Those without a value are left out. */
function figureList(figures) {
  const items = Object.entries(figures).filter(([, value]) => value);
  return element("dl", {}, items.map(([name, value]) => element("div", { "data-key": name }, element("dt", {}, name), element("dd", {}, value))));
}

function figures(turn) {
  const { completion_tokens: generated, first_seconds: first, queued_seconds: queued, load_seconds: load, seconds } = turn;
  // After a rewind or a note, the time also holds a prefill, and tokens that no longer count.
  const wasSteered = turn.events.some(({ type, kind }) => type === "note" || kind === "regenerated");
  const decoding = first == null || wasSteered ? 0 : seconds - first;
  return figureList({
    "prompt tokens": turn.stage !== "loading" && `${number(turn.prompt_tokens)} of ${number(turn.context_size)}`,
    "from the cache": number(turn.cached_tokens),
    generated: number(generated),
    "model passes": turn.passes && number(turn.passes),
    "waited for the model": load >= 0.1 && duration(load),
    queued: queued >= 0.1 && duration(queued),
    "first token": first != null && duration(first),
    total: duration(seconds),
    "tokens/s": generated > 1 && decoding > 0.01 && ((generated - 1) / decoding).toFixed(1),
  });
}

function inputView({ speaker, said }) {
  return said && section(speaker === "user" ? "After the user's message" : `After the result of ${speaker}`, paragraph("", said));
}

function refusalView({ http_status: status, param, code, count, body }) {
  return [
    figureList({ status, field: param, code, times: count > 1 && number(count) }),
    body == null ? paragraph("quiet", "The request was refused before its body was read.") : folded("The request's body", pre(body)),
  ];
}
