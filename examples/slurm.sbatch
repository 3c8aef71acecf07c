#!/bin/bash
# A run that outlasts SLURM's time limit: it saves five minutes before, and queues itself again.
#
#   sbatch examples/slurm.sbatch /shared/runs/edm edm max_steps=200000 microbatches=32
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

run_dir=$1
shift
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
before=$(unbroken status "$run_dir" --json 2>/dev/null)

# One torchrun on each node. It passes SLURM's signal on, and gives the workers 280 s to save.
srun --kill-on-bad-exit=0 bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_NNODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --master-addr="$first_node" --master-port=$((20000 + SLURM_JOB_ID % 10000)) \
    --signals-to-handle=SIGUSR1,SIGTERM,SIGINT --shutdown-timeout=280 \
    -m unbroken train "$@" --run-dir "$run_dir"
status=$?

# torchrun exits with 1 after any signal, so ask the run how it ended. If nothing has changed,
# this job failed before it could train, and another would too.
after=$(unbroken status "$run_dir" --json)
if [[ $status != 0 && $after == *'"state": "stopped"'* && $after != "$before" ]]; then
    scontrol requeue "$SLURM_JOB_ID"
else
    exit $status
fi
