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

# One torchrun on each node. It would kill its workers 30 s after a signal, which may be too soon
# for a save. So it ignores SLURM's signals, and the shell passes them to the workers. It keeps
# doing so, since a worker that is still starting does not listen yet.
on_each_node='
    (trap "" USR1 TERM; exec torchrun --signals-to-handle=SIGHUP --node-rank="$SLURM_NODEID" "$@") &
    agent=$!
    for signal in USR1 TERM; do trap "received=$signal" $signal; done
    while kill -0 $agent 2>/dev/null; do
        [[ $received ]] && kill -$received $(pgrep -P $agent) 2>/dev/null
        sleep 2
    done
    wait $agent
'

# Some versions of srun do not take --cpus-per-task from the job. --wait ends the other nodes five
# minutes after the first has ended: they have time to save, and do not wait for it for hours.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --kill-on-bad-exit=0 --wait=300 \
    bash -c "$on_each_node" torchrun \
    --nnodes="$SLURM_NNODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --master-addr="$first_node" --master-port=$((20000 + SLURM_JOB_ID % 10000)) \
    -m unbroken train "$@" --run-dir "$run_dir"
status=$?

# torchrun exits with 1 whenever a worker's status is not 0, so ask the run how it ended. If
# nothing has changed, this job failed before it could train, and another would too.
after=$(unbroken status "$run_dir" --json)
if [[ $status != 0 && $after == *'"state": "stopped"'* && $after != "$before" ]]; then
    scontrol requeue "$SLURM_JOB_ID"
else
    exit $status
fi
