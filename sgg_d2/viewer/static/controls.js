// Keys, and the sliders, which fetch the page again and keep its address up to date.
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const control = event.target.closest("input, select");
  if (control) {
    if (event.key === "Escape") control.blur();
    return;
  }
  const step = { j: 1, k: -1 }[event.key];
  if (step) {
    const items = [...document.querySelectorAll("a.card, li[data-objects]")];
    items[Math.max(items.indexOf(document.activeElement) + step, 0)]?.focus();
  } else if (event.key === "/") {
    event.preventDefault();
    document.querySelector("input[type=search]")?.focus();
  } else {
    [...document.querySelectorAll("a[data-key]")].find((x) => x.dataset.key === event.key)?.click();
  }
});

let fetching = false;
async function refresh() {
  if (fetching) return; // the loop below catches up with the slider
  fetching = true;
  try {
    for (let shown; shown !== location.href; ) {
      shown = location.href;
      const page = new DOMParser().parseFromString(await (await fetch(shown)).text(), "text/html");
      for (const part of ["#panels", ".pager", "nav", "[data-key=Escape]"]) {
        const fresh = page.querySelector(part);
        if (fresh) document.querySelector(part).replaceWith(fresh);
      }
    }
  } finally {
    fetching = false;
  }
}

for (const slider of document.querySelectorAll("input[type=range]")) {
  slider.addEventListener("input", () => {
    slider.nextElementSibling.value = slider.value;
    const url = new URL(location);
    url.searchParams.set(slider.name, slider.value);
    history.replaceState(null, "", url);
    refresh();
  });
  // After a drag, the arrow keys go back to turning pages.
  slider.addEventListener("pointerup", () => slider.blur());
}
document.querySelector("select")?.addEventListener("change", (event) => event.target.form.submit());
