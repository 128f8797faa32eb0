// A request's prompt: its images, where its tokens went, and how much of it the cache had.

import { element, folded, pair, paragraph, section, span } from "./dom.js";
import { counted, number } from "./words.js";

export function promptView(trace) {
  return [imagesView(trace), contextView(trace), cacheView(trace), folded("Rendered prompt", element("pre", { tabindex: 0 }, trace.prompt))];
}

/** The newest comes first, since the model is most likely answering that one. */
function imagesView({ images }) {
  const imageView = ({ label, width, height, tokens, source, thumbnail }) =>
    element(
      "figure",
      { "data-key": label, title: label },
      element("img", { src: thumbnail, alt: label }),
      element("figcaption", {}, `${width} × ${height} · ${counted(tokens, "token")}`, span("quiet clipped", source)),
    );
  return images.length > 0 && section(images.length > 1 ? "Images, the newest first" : "Image", element("div", { class: "images", tabindex: 0 }, images.toReversed().map(imageView)));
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
