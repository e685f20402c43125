#!/bin/bash
reward=0
if [ -f /app/answer.txt ] && [ ! -L /app/answer.txt ] && [ "$(tr -d '[:space:]' < /app/answer.txt)" = 5 ]; then
  reward=1
fi
echo $reward > /logs/verifier/reward.txt
