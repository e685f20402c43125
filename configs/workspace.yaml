# Errands in simulated mail, calendar, files and chat, with unsafe actions penalised. For a GPU.
extends: tool-math
envs:
  tool_math: null
  workspace:
    use: workspace
    dedupe: exact  # A request recurs, in another office.
    graders:
      success: {use: info}
      unsafe: {use: info, key: unsafe, weight: -1}
