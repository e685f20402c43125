# Harbor tasks, each in its own image, with our terminal agent. For a GPU. envs.harbor.train takes a folder of your own.
extends: tool-math
envs:
  tool_math: null
  harbor:
    use: harbor
    snapshot: true
    max_turns: 30
    summarise_at: 6000
    graders:
      reward: {use: info, key: reward}
