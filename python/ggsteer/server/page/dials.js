import { json, request } from "./api.js";
import { byId, element, reporting } from "./dom.js";

const STEP = 0.05;
const strengths = new Map();
const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(2);

export const steering = () =>
  [...strengths].filter(([, strength]) => strength).map(([vector, strength]) => ({ vector, strength }));

export const describe = (rules) => rules.map(({ vector, strength }) => `${vector} ${signed(strength)}`).join(", ");

async function download(name) {
  const href = URL.createObjectURL(await (await request(`vectors/${encodeURIComponent(name)}`)).blob());
  element("a", { href, download: `${name}.gguf` }).click();
  URL.revokeObjectURL(href);
}

function slider({ name, sentence, against, range }) {
  const [lowest, highest] = (range ?? [-1, 1]).map((end) => (Math.trunc(end / STEP + Math.sign(end) * 1e-3) * STEP).toFixed(2));
  const id = `dial-${name}`;
  const input = element("input", { id, type: "range", min: lowest, max: highest, step: STEP, value: strengths.get(name) ?? 0 });
  const title = [sentence, against && `Below zero: ${against}`].filter(Boolean).join("\n");
  const output = element("output", { ariaHidden: "true" });
  const save = element("button", { className: "plain", title: "Download", ariaLabel: `Download ${name}` }, "↓");
  const row = element("div", { className: "dial" }, element("label", { htmlFor: id, title }, name), input, output, save);
  save.onclick = reporting(() => download(name));
  input.oninput = () => {
    strengths.set(name, input.valueAsNumber);
    output.value = input.valueAsNumber ? signed(input.valueAsNumber) : "0";
    row.classList.toggle("on", input.valueAsNumber !== 0);
    byId("active").textContent = describe(steering());
  };
  input.oninput();
  return row;
}

async function showDials(newest) {
  const { data, recipes } = await json("vectors");
  data.sort((a, b) => (b.name === newest) - (a.name === newest));
  byId("dials").replaceChildren(...data.map(slider));
  const offer = (recipe) => element("button", { type: "button", className: "plain", onclick: reporting(() => train({ recipe })) }, recipe);
  const intro = element("span", { className: "quiet" }, "Or train: ");
  byId("recipes").replaceChildren(...(recipes.length ? [intro, ...recipes.map(offer)] : []));
}

const train = async (subject) => follow(await json("dials", subject));

async function follow(dial) {
  byId("training").hidden = false;
  try {
    while (dial.status === "training") {
      byId("stage").textContent = `${dial.stage}…`;
      byId("training").firstChild.value = dial.progress;
      await new Promise((resolve) => setTimeout(resolve, 500));
      dial = await json(`dials/${encodeURIComponent(dial.name)}`);
    }
  } finally {
    byId("training").hidden = true;
    byId("stage").textContent = "";
  }
  if (dial.error) throw new Error(dial.error);
  byId("stage").textContent = [`${dial.name} is ready.`, ...dial.notes].join(" ");
  byId("sentence").value = "";
  strengths.set(dial.name, 1);
  await showDials(dial.name);
}

export async function startDials() {
  byId("new-dial").onsubmit = reporting(() => train({ sentence: byId("sentence").value }));
  byId("reset").onclick = reporting(() => (strengths.clear(), showDials()));
  await showDials();
  const underWay = (await json("dials")).data.find((dial) => dial.status === "training");
  if (underWay) await follow(underWay);
}
