#!/bin/bash
expected="[database]
host=db
port=5432
[server]
host=localhost
port=9090
workers=4"
reward=0
if [ "$(tr -d ' \t' < /etc/shop/settings.ini | grep .)" = "$expected" ]; then
  reward=1
fi
echo $reward > /logs/verifier/reward.txt
