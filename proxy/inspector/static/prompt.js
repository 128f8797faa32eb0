// A request's prompt: where its tokens went, and how much of it the cache had.

import { element, folded, pair, paragraph, section, span } from "./dom.js";
import { number } from "./words.js";

export function promptView(trace) {
  return [contextView(trace), cacheView(trace), folded("Rendered prompt", element("pre", { tabindex: 0 }, trace.prompt))];
}

function contextView({ context, prompt_tokens: total }) {
  const bar = (name, tokens) => [
    element("span", { class: "clipped", title: name }, name),
    span("tokens", number(tokens)),
    element("meter", { max: total, value: tokens, "aria-label": name }),
  ];
  const shareView = ({ name, tokens, parts }) => {
    const row = (tag, ...cells) => element(tag, { class: "share" }, bar(...cells));
    if (!parts.length) return row("div", name, tokens);
    return element("details", { "data-key": name }, row("summary", name, tokens), parts.map((part) => row("div", ...part)));
  };
  const body = context ? element("div", { class: "shares" }, context.map(shareView)) : paragraph("quiet", "The tokens cannot be counted while the model is unloaded or its upstream is down.");
  return section("Where the context went, in estimated tokens", body);
}

function cacheView({ prompt_tokens: total, cached_tokens: cached, divergence, stage }) {
  const isKnown = !["queued", "upstream"].includes(stage) || cached > 0;
  return (
    (isKnown || divergence) &&
    section(
      "Cache",
      isKnown && paragraph("", `${number(cached)} of the prompt's ${number(total)} tokens came from the cache.`),
      divergence && [
        paragraph("", "The prompt is closest to that of ", element("a", { href: `#${divergence.from}` }, `request ${divergence.from}`), ", and differs from it here:"),
        pair(["then", [span("around", divergence.shared), element("del", {}, divergence.then)]], ["now", [span("around", divergence.shared), element("ins", {}, divergence.now)]]),
      ],
    )
  );
}
