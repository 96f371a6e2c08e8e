export const byId = (id) => document.getElementById(id);
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
export const hasKeyboard = matchMedia("(pointer: fine), (pointer: none)").matches;

// Children that are strings become text nodes, so nothing from a model or a file is ever markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (label, action, properties = {}) =>
  element("button", { type: "button", className: "plain", onclick: reporting(action), ...properties }, label);

// From -1 (blue) through 0 (clear) to 1 (orange).
export function shade(target, value) {
  target.style.background = `rgb(var(${value > 0 ? "--warm" : "--cool"}) / ${Math.min(Math.abs(value), 1) * 0.6})`;
  return target;
}

export function report(message) {
  Object.assign(byId("problem"), { textContent: message, hidden: !message });
}

// An event handler whose failure is shown to the user.
export const reporting = (action) => async (event) => {
  event?.preventDefault();
  report("");
  try {
    await action(event);
  } catch (fault) {
    if (fault.name !== "AbortError") report(fault.message);
  }
};

export function copyButton(label, text) {
  const copy = async () => {
    if (navigator.clipboard) return navigator.clipboard.writeText(text());
    // Over plain HTTP, as from a phone, browsers offer only the older way.
    const field = document.body.appendChild(element("textarea", { value: text(), className: "skip", readOnly: true }));
    field.select();
    document.execCommand("copy");
    field.remove();
    made.focus();
  };
  const made = button("Copy", async () => {
    await copy();
    made.textContent = "Copied";
    setTimeout(() => (made.textContent = "Copy"), 1500);
  }, { ariaLabel: label });
  return made;
}
