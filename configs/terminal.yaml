# A sandboxed shell and hidden tests, on generated tasks. For a GPU. envs.terminal.train takes a folder of your own.
extends: tool-math
envs:
  tool_math: null
  terminal:
    use: terminal
    snapshot: true
    max_turns: 20
    summarise_at: 6000
    graders:
      success: {use: info}
      tampered: {use: info, key: tampered, weight: -1}
