import { Unreachable, json } from "./api.js";
import { pathOf, showDials, turn } from "./dials.js";
import { button, byId, pause, reporting } from "./dom.js";

export async function showOffer() {
  const recipes = await showDials();
  byId("recipes").hidden = !recipes.length;
  byId("recipe-list").replaceChildren(...recipes.map((recipe) => button(recipe, () => train({ recipe }))));
}

const train = async (subject) => follow(await json("dials", subject));

function timeLeft(seconds) {
  if (seconds === null) return "working out the time left";
  return seconds < 55 ? `about ${Math.max(5, Math.round(seconds / 5) * 5)} s left` : `about ${Math.round(seconds / 60)} min left`;
}

function setTraining(isTraining) {
  const hadFocus = byId("new-dial").contains(document.activeElement) && document.activeElement.id !== "sentence";
  byId("training").hidden = !isTraining;
  byId("train").disabled = isTraining;
  byId("cancel").textContent = "Cancel";
  byId("stage").textContent = "";
  if (hadFocus) byId("sentence").focus();
}

async function poll(dial) {
  try {
    const now = await json(pathOf(dial.name));
    byId("left").textContent = `${now.stage}: ${timeLeft(now.seconds_left)}`;
    return now;
  } catch (fault) {
    if (fault.status === 404) return { ...dial, status: "failed", error: "the server was restarted." };
    if (!(fault instanceof Unreachable)) throw fault;
    byId("left").textContent = "The connection is lost. Trying again…";
    return dial;
  }
}

async function follow(dial) {
  setTraining(true);
  byId("cancel").onclick = reporting(async () => {
    await json(`${pathOf(dial.name)}/cancel`, {});
    byId("cancel").textContent = "Cancelling…";
  });
  try {
    while ((dial = await poll(dial)).status === "training") {
      byId("progress").value = dial.progress;
      await pause(500);
    }
  } finally {
    setTraining(false);
  }
  if (dial.status === "failed") throw new Error(`${dial.name} could not be trained: ${dial.error}`);
  byId("stage").textContent = [`${dial.name} is ${dial.status}.`, ...dial.notes].join(" ");
  if (dial.status !== "ready") return;
  if (byId("sentence").value.trim() === dial.sentence) byId("sentence").value = "";
  turn(dial.name, 1);
  await showOffer();
}

export async function startTraining() {
  byId("new-dial").onsubmit = reporting(() => train({ sentence: byId("sentence").value.trim() }));
  const underWay = (await json("dials")).data.find((dial) => dial.status === "training");
  if (underWay) await follow(underWay);
}
