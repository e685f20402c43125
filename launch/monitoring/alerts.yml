groups:
  - name: inflight
    rules:
      - alert: RunDown
        expr: up{job="inflight"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has failed, or its driver was killed."
          description: >-
            Read `error` in its run.json, and logs/driver.log. The same command resumes it.
            To give it up, delete its file in .targets.
      - alert: RunStalled
        expr: >-
          time() - rl_last_progress_timestamp_seconds > 900
          unless time() - rl_last_progress_timestamp_seconds < 5 * rl_step_duration_seconds
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has finished no step for 15 minutes, and five times as long as its last."
          description: >-
            Look at the dashboard's queues. Groups with graders mean a slow grader or a judge that is down;
            running groups, an environment or engine; ready ones, the learner. Then read that actor's log.
      - alert: WeightMismatch
        expr: increase(rl_weight_mismatches_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "An engine of {{ $labels.run }} disagreed with the learner about the weights."
          description: >-
            events.jsonl names it. The run reloads it, unless guard.weights is warn.
            If this recurs, stop the run and try the hardware with `rl check RECIPE --cluster`.
      - alert: GradersFailing
        expr: >-
          sum without (cause) (increase(rl_grader_errors_total[15m])) > 0.1 * increase(rl_grader_calls_total[15m])
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "In {{ $labels.run }}, the grader {{ $labels.grader }} of {{ $labels.env }} fails on over 10% of episodes."
          description: >-
            Read logs/grader-0.log, or filter `rl report` by the flag "grader error".
            Correct the grader or raise its timeout_s, and resume.
      - alert: RewardGamed
        expr: rl_alarm == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} shows a sign of a gamed reward: {{ $labels.kind }}."
          description: >-
            Read the examples in `rl report`. If the replies cheat, correct the grader, try it with
            `rl check RECIPE --rewards`, and start again from a step before the alarm.
      - alert: LearningStopped
        expr: rl_serve_learning == 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} still serves its users, but no longer learns."
          description: >-
            The last line of its events.jsonl has the cause. Correct that, and start the server again.
      - alert: RepliesNotStored
        expr: increase(rl_serve_unstored_replies_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} sends replies that it cannot store, so their feedback is lost."
          description: >-
            Free space on the disk of its run folder. To store less, lower `serve.max_replies` or
            `serve.retention_days`.
      - alert: RestartsLooping
        # Occasions are counted, not actors, since one lost node restarts many at once.
        expr: changes(rl_restarts_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has restarted actors of the role {{ $labels.role }} three times in 30 minutes."
          description: >-
            events.jsonl has the causes. If the actor was only slow, raise `supervision.stuck_s`. If the learner
            ran out of memory, lower `learner.micro_batch_tokens`. The run ends at `supervision.max_restarts`.
      - alert: RanksDisagree
        expr: increase(rl_device_mismatches_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The learner of {{ $labels.run }} got different results for the same forward pass."
          description: >-
            events.jsonl names the ranks. Suspect their GPUs: try them with `rl check RECIPE --cluster`,
            and move the learner to other nodes with `learner.resources`.
      - alert: UpdatesSkipped
        # A single such step is discarded and does no harm.
        expr: changes(rl_skipped_updates_total[30m]) >= 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} keeps discarding updates, because their gradient is not finite."
          description: >-
            Lower `learner.lr`. If you wrote `algorithm.loss` or `algorithm.advantage` yourself,
            look there for a division by zero.
      - alert: RolledBack
        expr: increase(rl_rollbacks_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has returned to a checkpoint, after a spike or a collapse."
          description: >-
            events.jsonl has the cause. If this recurs, lower `learner.lr` or `rollout.max_staleness`.
            The run ends after `guard.max_rollbacks`.
      - alert: LogprobGapHigh
        expr: avg_over_time(rl_logprob_gap_nats[15m]) > 0.3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} trains on samples whose log-probabilities are far from the learner's."
          description: >-
            If the probe's gap on the dashboard is low, the samples are stale: lower `learner.lr` or
            `rollout.max_staleness` (in a server, `serve.max_staleness`). If it is high too, the engines compute
            differently: unset `rollout.quantization`, and try `rl check RECIPE --cluster`.
      - alert: NothingToLearn
        expr: >-
          changes(rl_tied_groups_total[30m]) >= 5 and increase(rl_trained_tokens_total[30m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has trained on nothing for five steps or more, because every group's rewards tie."
          description: >-
            The tasks are too hard or too easy, or a grader scores all replies alike: try it with
            `rl check RECIPE --rewards`. For more varied groups, raise `algorithm.group_size` or `rollout.temperature`.
      - alert: RepliesCutOff
        expr: avg_over_time(rl_truncated_ratio[15m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "In {{ $labels.run }}, most episodes of {{ $labels.env }} are cut off at a length limit."
          description: >-
            They are graded as they stand. If they need more room, raise `rollout.max_new_tokens` or
            `rollout.max_seq_len`. If they ramble, set `algorithm.overlong`.
      - alert: ToolCallsFailing
        expr: avg_over_time(rl_episode_tool_errors[15m]) > 0.5 * avg_over_time(rl_episode_tool_calls[15m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "In {{ $labels.run }}, most tool calls of {{ $labels.env }} fail."
          description: >-
            Read the tools' answers in `rl report`. If they time out, raise `envs.{{ $labels.env }}.tool_timeout_s`.
            If good calls are read as malformed, set `rollout.parser`. events.jsonl has a tool's stack trace.
      - alert: EnvironmentFailing
        expr: avg_over_time(rl_episode_ending_ratio{reason="error"}[15m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "In {{ $labels.run }}, over 10% of the episodes of {{ $labels.env }} end with an error."
          description: >-
            events.jsonl has the stack trace. Correct the environment, or raise `envs.{{ $labels.env }}.timeout_s`
            if episodes time out, and resume.
      - alert: ReplayNeverFits
        expr: increase(rl_fresh_starts_total[1h]) > 0 and rl_replayed_calls_total == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The interrupted episodes of {{ $labels.run }} all start afresh, although their calls were journalled."
          description: >-
            Keep times and temporary paths out of the tools' output, or set `envs.NAME.replayable` to false.
            If the calls were only too old, raise `rollout.max_staleness`.
