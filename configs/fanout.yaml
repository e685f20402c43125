# An orchestrator learns to divide look-ups among frozen sub-agents. For GPUs, one of which serves those.
extends: tool-math
frozen:
  assistant: {model: "${model}", max_new_tokens: 256}
envs:
  tool_math: null
  fanout:
    use: fanout
    subagent: assistant
    only_delegates: true
    dedupe: exact
    graders:
      success: {use: info}
      parallelism: {use: info, key: parallelism, weight: {schedule: linear, value: 0.3, steps: 100}}
      finished: {use: info, key: finished, weight: {schedule: linear, value: 0.2, steps: 100}}
      # Fewer is better, so these have a gate that always passes: without one, a fall would count as a gamed reward.
      critical_path: {use: info, key: critical_path, weight: 0, gate: 0}
      total_steps: {use: info, key: total_steps, weight: 0, gate: 0}
