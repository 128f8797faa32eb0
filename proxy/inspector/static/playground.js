// The playground: a prompt for the model, or pasted output for the parser.

import { byId, element, paragraph, pre, section } from "./dom.js";
import { outputView } from "./output.js";
import { RequestPane } from "./request.js";
import { fetched, send } from "./server.js";

const MAX_TOKENS = 4096;
const pane = new RequestPane(byId("result"));
let tracing = true;
/** The id by which the server has named the request that the pane is to show. */
let requestId = null;
let underWay = null;
/** What the server last said of each model, by its name. */
let known = new Map();

export async function showPlayground(server) {
  tracing = server.tracing;
  known = new Map(server.models.map((each) => [each.name, each]));
  const models = server.models.filter((each) => each.kind === "chat").map((each) => each.name);
  offer(byId("format"), server.formats, server.format);
  offer(byId("model"), models, server.model);
  byId("model-label").hidden = models.length < 2;
  const own = server.requests.find((row) => row.request_id === requestId);
  if (own) await pane.show(own, server);
}

/** Adds the names that `select` lacks, and leaves the user's choice as it is. */
function offer(select, names, first) {
  const added = names.filter((name) => ![...select.options].some((option) => option.value === name));
  select.append(...added.map((name) => element("option", { value: name, selected: name === first && "" }, name)));
}

function tools() {
  try {
    return [JSON.parse(byId("tools").value.trim() || "[]")].flat();
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}

/** The answer is streamed only so that its id comes at once. The pane shows it from its trace. */
async function ask(signal, refresh) {
  const messages = [{ role: "user", content: byId("prompt").value }];
  const body = { model: byId("model").value, messages, tools: tools(), tool_choice: byId("choice").value, max_tokens: MAX_TOKENS, stream: tracing };
  if (known.get(body.model)?.loaded === false) pane.showInstead(paragraph("quiet", `Waiting for ${body.model} to load…`));
  const response = await send("v1/chat/completions", body, signal);
  if (!body.stream) {
    const { choices } = await response.json();
    return pane.showInstead(section("Answer", pre(JSON.stringify(choices[0].message, null, 2))));
  }
  requestId = response.headers.get("x-request-id");
  refresh();
  // A request that fails before its answer begins, as in a load, has no trace that could say so.
  const last = (await response.text()).split("\n\n").findLast((event) => event.startsWith("data: {"));
  const { error } = JSON.parse(last.slice("data: ".length));
  if (error) throw new Error(error.message);
}

/** Whether the server has a trace of the request, which then tells how it ended. */
async function isTraced() {
  const server = requestId && (await fetched("inspector/requests").catch(() => null));
  return Boolean(server?.requests.some((row) => row.request_id === requestId));
}

async function parse(signal) {
  const body = { format: byId("format").value, model: byId("model").value, tools: tools(), output: byId("output").value, prompt_end: byId("prompt-end").value, finish: byId("finish").value };
  pane.showInstead(outputView(await fetched("inspector/parse", body, signal)));
}

/** Whatever is submitted stops what was under way. `refresh` polls the server at once. */
export function startPlayground(refresh) {
  for (const [id, work] of Object.entries({ ask, paste: parse })) {
    byId(id).addEventListener("submit", async (event) => {
      event.preventDefault();
      underWay?.abort();
      const own = (underWay = new AbortController());
      requestId = null;
      pane.showInstead(paragraph("quiet", "Waiting for the server…"));
      byId("stop-bar").hidden = false;
      byId("outcome").focus({ preventScroll: true });
      byId("outcome").scrollIntoView();
      try {
        await work(own.signal, refresh);
      } catch (error) {
        if (!(await isTraced()) && underWay === own) pane.showInstead(own.signal.aborted ? paragraph("quiet", "Stopped.") : paragraph("error", error.message));
      }
      if (underWay === own) byId("stop-bar").hidden = true;
      refresh();
    });
  }
  byId("model").addEventListener("change", ({ target }) => (byId("format").value = known.get(target.value)?.format || byId("format").value));
  byId("stop").addEventListener("click", () => underWay.abort());
}
