import { json } from "./api.js";
import { startChat } from "./chat.js";
import { startDials } from "./dials.js";
import { byId, element, reporting } from "./dom.js";
import { startLens } from "./lens.js";

const VIEWS = ["chat", "lens"];

for (const view of VIEWS) {
  byId(`show-${view}`).onclick = () => {
    for (const each of VIEWS) {
      byId(each).hidden = each !== view;
      byId(`show-${each}`).ariaPressed = String(each === view);
    }
  };
}
byId("panel").open = !matchMedia("(max-width: 46rem)").matches;
startChat();
startLens();
reporting(async () => {
  byId("model").textContent = (await json("models")).data[0].name;
  byId("probe").append(...(await json("probes")).data.map(({ name }) => element("option", {}, name)));
  await startDials();
})();
