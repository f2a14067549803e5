const search = document.querySelector("input[type=search]");
search.addEventListener("input", () => {
  const wanted = search.value.trim().toLowerCase();
  for (const host of document.querySelectorAll(".host")) {
    host.hidden = !host.textContent.toLowerCase().includes(wanted);
  }
  for (const rack of document.querySelectorAll(".rack")) {
    rack.hidden = !rack.querySelector(".host:not([hidden])");
  }
});
