// The view of a run's recipe.

function recipeView() {
  const keys = card({ id: "recipe" });
  return {
    nodes: [controls(runMenu(), checkbox("Show the defaults too", "defaults")), keys],
    refresh() {
      const shown = chosenRun().settings.filter((setting) => state.defaults || !setting.isDefault);
      const breakable = (key) => key.split(/(?<=\.)/).map((part) => [part, tag("wbr")]);
      const line = ({ key, value, isDefault }) => fill(row([breakable(key), value]), { class: isDefault && "faint" }, []);
      region(keys, shown, () => table(["Key", "Value"], shown.map(line)));
    },
  };
}
