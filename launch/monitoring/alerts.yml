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
