#!/bin/bash
expected="archive/report-2023-q1.txt:sales of 2023 q1
archive/report-2023-q2.txt:sales of 2023 q2
reports/notes-2023.txt:not a report
reports/report-2022-q1.txt:sales of 2022 q1
reports/report-2022-q2.txt:sales of 2022 q2
reports/report-2024-q1.txt:sales of 2024 q1
reports/report-2024-q2.txt:sales of 2024 q2"
reward=0
if [ "$(cd /app && grep -r '' archive reports | LC_ALL=C sort)" = "$expected" ]; then
  reward=1
fi
echo "{\"reward\": $reward}" > /logs/verifier/reward.json
