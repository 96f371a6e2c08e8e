// The sliders, and what can be done with one dial.
import { json, request } from "./api.js";
import { button, byId, element, reporting } from "./dom.js";
import { all, save, shown } from "./store.js";

const STEP = 0.05;
const sliders = new Map(); // by name, each with a function that shows its strength
const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(2);
export const pathOf = (name) => `dials/${encodeURIComponent(name)}`;
export const isOffered = (name) => sliders.has(name);

export const steering = () =>
  Object.entries(shown.chat.dials)
    .filter(([vector, strength]) => strength && isOffered(vector))
    .map(([vector, strength]) => ({ vector, strength }));

export const describe = (rules) => rules.map(({ vector, strength }) => `${vector} ${signed(strength)}`).join(", ");

export function showStrengths() {
  for (const show of sliders.values()) show();
  byId("active").textContent = describe(steering());
}

export function setStrengths(dials) {
  save(Object.assign(shown.chat, { dials }));
  showStrengths();
}

export const turn = (name, strength) => setStrengths({ ...shown.chat.dials, [name]: strength });

function slider(dial) {
  const { name } = dial;
  const [min, max] = (dial.range ?? [-1, 1]).map((end) => Number((Math.trunc(end / STEP + Math.sign(end) * 1e-3) * STEP).toFixed(2)));
  const input = element("input", { id: `slider-${name}`, type: "range", min, max, step: STEP, ariaKeyShortcuts: "0" });
  const value = button("0", () => turn(name, 0), { className: "plain value", title: "Set to zero", tabIndex: -1, ariaHidden: "true" });
  const more = button("⋯", () => manage(dial), { ariaLabel: `More for ${name}`, className: "plain more" });
  const track = element("div", { className: "track" }, input);
  const row = element("div", { className: "dial" }, element("label", { htmlFor: input.id, title: dial.sentence ?? "" }, name), value, track, more);
  track.style.setProperty("--zero", min / (min - max) || 0);
  input.oninput = () => turn(name, input.valueAsNumber);
  input.addEventListener("keydown", (event) => event.key === "0" && turn(name, 0));
  sliders.set(name, () => {
    const strength = Object.hasOwn(shown.chat.dials, name) ? shown.chat.dials[name] : 0;
    input.value = strength;
    value.textContent = strength ? signed(strength) : "0";
    row.classList.toggle("on", strength !== 0);
  });
  return row;
}

let areLoaded = false;

// Without them, a chat's dials would be left out in silence.
export const loaded = async () => areLoaded || showDials();

// Gives the recipes that have yet to be trained.
export async function showDials() {
  const { data, recipes } = await json("vectors");
  const focused = document.activeElement.id;
  sliders.clear();
  areLoaded = true;
  byId("dials").replaceChildren(...data.sort((a, b) => b.own - a.own).map(slider));
  showStrengths();
  if (focused.startsWith("slider-")) byId(focused)?.focus();
  return recipes;
}

async function download(name) {
  const href = URL.createObjectURL(await (await request(`vectors/${encodeURIComponent(name)}`)).blob());
  element("a", { href, download: `${name}.gguf` }).click();
  URL.revokeObjectURL(href);
}

async function rename(old, wanted) {
  const { name } = await json(pathOf(old), { name: wanted });
  for (const chat of [shown.chat, ...all().filter(({ id }) => id !== shown.chat.id)]) {
    chat.dials = Object.fromEntries(Object.entries(chat.dials).map(([each, strength]) => [each === old ? name : each, strength]));
    for (const rule of chat.turns.flatMap((each) => each.steered.steer)) if (rule.vector === old) rule.vector = name;
    save(chat);
  }
  return `slider-${name}`;
}

async function remove(name) {
  if (!confirm(`Delete the dial ${name} from the server? It would have to be trained again.`)) return `slider-${name}`;
  await request(pathOf(name), undefined, { method: "DELETE" });
  turn(name, 0);
  return "sentence";
}

function manage({ name, sentence, against, own }) {
  const dialog = byId("dial-dialog");
  // The change gives the id of what should have the focus after it.
  const changing = (change) => async (event) => {
    event.preventDefault();
    try {
      const next = await change();
      await showDials();
      dialog.close();
      byId(next).focus();
    } catch (fault) {
      byId("dial-problem").textContent = fault.message;
    }
  };
  byId("dial-title").textContent = byId("dial-name").value = name;
  byId("dial-sentence").textContent = [sentence, against && `Below zero: ${against}`].filter(Boolean).join("\n");
  byId("dial-problem").textContent = "";
  byId("rename").hidden = byId("delete-dial").hidden = !own;
  byId("rename").onsubmit = changing(() => rename(name, byId("dial-name").value));
  byId("delete-dial").onclick = changing(() => remove(name));
  byId("download").onclick = reporting(() => (dialog.close(), download(name)));
  dialog.showModal();
}
