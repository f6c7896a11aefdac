#!/usr/bin/env bash
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
# Each task must see all the GPUs of its node, as DeepEP maps its peers' memory: do not use --gpus-per-task.
# Rank 0 reads the input and writes the results. A job that is requeued goes on where it stopped.

srun jax-moe generate --model openai/gpt-oss-120b --coordinator-address auto \
    --input prompts.jsonl --output results.jsonl --resume
