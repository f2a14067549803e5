const search = document.querySelector("input[type=search]");
search.addEventListener("input", () => {
  const wanted = search.value.toLowerCase().split(/\s+/);
  for (const host of document.querySelectorAll(".host")) {
    host.hidden = !wanted.every((word) => host.dataset.words.includes(word));
  }
  for (const rack of document.querySelectorAll(".rack")) {
    rack.hidden = !rack.querySelector(".host:not([hidden])");
  }
});
