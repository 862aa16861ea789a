#!/bin/sh
# Runs the example in a copy of this folder: sh run.sh SNIPS_FOLDER
set -ex
python prepare.py "$1"
sealrun learner tick learner.yaml   # the baseline
sealrun learner tick learner.yaml   # a promotion
sealrun learner add learner.yaml corrupted.jsonl --origin vendor
sealrun learner tick learner.yaml   # a rejection
sealrun learner withdraw learner.yaml 2
sealrun learner tick learner.yaml --set trigger.monitor_hours=0
sealrun learner tick learner.yaml   # a no-op
sealrun learner status learner.yaml
sealrun report learner.yaml
