import { Unreachable, json } from "./api.js";
import { startChat } from "./chat.js";
import { setStrengths } from "./dials.js";
import { byId, element, hasKeyboard, pause, report, reporting } from "./dom.js";
import { startLens } from "./lens.js";
import { shown } from "./store.js";
import { showOffer, startTraining } from "./training.js";

const VIEWS = ["chat", "lens"];

for (const view of VIEWS) {
  byId(`show-${view}`).onclick = () => {
    for (const each of VIEWS) {
      byId(each).hidden = each !== view;
      byId(`show-${each}`).ariaPressed = String(each === view);
    }
    if (hasKeyboard) byId(view === "chat" ? "message" : "lens-text").focus();
  };
}
const narrow = matchMedia("(max-width: 46rem)");
byId("panel").open = !narrow.matches;
byId("message").addEventListener("focus", () => narrow.matches && (byId("panel").open = false));
byId("reset").onclick = () => setStrengths({});

async function connect() {
  try {
    byId("model").textContent = (await json("models")).data[0].name;
  } catch (fault) {
    if (!(fault instanceof Unreachable)) throw fault;
    report(fault.message);
    return pause(2000).then(reporting(connect));
  }
  byId("enter-key").hidden = true;
  const probes = (await json("probes")).data.map(({ name }) => element("option", {}, name));
  byId("probe").replaceChildren(byId("probe").firstChild, ...probes);
  byId("probe").selectedIndex = 1 + probes.findIndex(({ value }) => value === shown.chat.probe);
  await showOffer();
  await startTraining();
}

// A key that a later request asked for.
byId("key-dialog").addEventListener("close", () => byId("key-dialog").returnValue && !byId("enter-key").hidden && reporting(connect)());
startChat();
startLens();
byId("enter-key").onclick = () => ((byId("enter-key").hidden = true), reporting(connect)());
reporting(connect)();
