# Retrieval with pruning over XQuAD's English passages, rewarded for the answer and the passages kept. For a GPU.
extends: tool-math
envs:
  tool_math: null
  search:
    use: search
    train: google/xquad:xquad.en:validation
    graders:
      answer: {use: f1}
      found: {use: info, key: found, weight: 0.5}
      precision: {use: info, key: precision, weight: 0.1}
