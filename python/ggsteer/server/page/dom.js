export const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes, so nothing from a model or a file is ever markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// From -1 (blue) through 0 (clear) to 1 (orange).
export function shade(target, value) {
  target.style.background = `rgb(var(${value > 0 ? "--warm" : "--cool"}) / ${Math.min(Math.abs(value), 1) * 0.6})`;
  return target;
}

// An event handler whose failure is shown to the user.
export const reporting = (action) => async (event) => {
  event?.preventDefault();
  byId("problem").hidden = true;
  try {
    await action(event);
  } catch (fault) {
    if (fault.name !== "AbortError") Object.assign(byId("problem"), { textContent: fault.message, hidden: false });
  }
};
