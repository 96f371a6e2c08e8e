import { json } from "./api.js";
import { describe, steering } from "./dials.js";
import { byId, element, reporting, shade } from "./dom.js";

const visible = (token) => token.replaceAll("\n", "\\n");
const heading = (scope, text) => element("th", { scope }, String(text));
const row = (...cells) => element("tr", {}, ...cells);

function layerRow({ layer, top, probability, entropy }) {
  const cell = (token, n) => {
    const title = `${Math.round(100 * probability[n])}% likely; entropy ${entropy[n].toFixed(1)} nats`;
    return shade(element("td", { title }, visible(token)), Math.exp(-entropy[n] / 3));
  };
  return row(heading("row", layer), ...top.map(cell));
}

const AT_ONCE = 24; // tokens

// Without `stop`, at the text's end.
async function look(text, stop) {
  const steer = steering();
  byId("lens-note").textContent = "Reading…";
  const view = await json("lens", { text, steer, stop, last: AT_ONCE }).finally(() => (byId("lens-note").textContent = ""));
  const [total, end] = [view.total_tokens, stop ?? view.total_tokens];
  const start = end - view.tokens.length;
  byId("lens-pages").hidden = total <= AT_ONCE;
  byId("lens-range").textContent = `Tokens ${start + 1} to ${end} of ${total}`;
  for (const [id, next] of [["earlier", Math.max(start, AT_ONCE)], ["later", Math.min(end + AT_ONCE, total)]]) {
    byId(id).ariaDisabled = String(next === end);
    byId(id).onclick = reporting(() => next !== end && look(text, next));
  }
  const head = row(heading("col", "layer"), ...view.tokens.map((token) => heading("col", visible(token))));
  const depths = row(heading("row", "depth"), ...view.depth.map((depth) => element("td", {}, String(depth))));
  const body = element("tbody", {}, depths, ...view.layers.toReversed().map(layerRow));
  byId("grid").replaceChildren(element("table", {}, element("thead", {}, head), body));
  byId("lens-note").textContent =
    `${view.tuned ? "Tuned" : "Logit"} lens, ${describe(steer) || "unsteered"}. Each cell is a layer's guess at the next ` +
    "token; the stronger its colour, the surer the layer. Depth is the layer at which the guess settles.";
}

export function startLens() {
  byId("look").onsubmit = reporting(() => look(byId("lens-text").value));
}
