# `short`, learned from traffic instead.
extends: short.yaml
eval: {every: 4}
serve: {batch_size: 32, max_concurrent: 64}
