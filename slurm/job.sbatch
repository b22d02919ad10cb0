#!/bin/bash
{% for option in options %}
#SBATCH {{ option }}
{% endfor %}

exit_on_setup_error() { echo "not requeued: set-up failed: $1" >&2; exit {{ user_error }}; }
{% for command in site.setup %}
eval {{ command | quote }} || exit_on_setup_error {{ command | quote }}
{% endfor %}
{% for module in site.modules %}
module load {{ module | quote }} || exit_on_setup_error {{ ("module load " ~ module) | quote }}
{% endfor %}
set +eu # a sourced file may have set these, and the script must outlive a failing srun
{% for name, value in site.environment.items() %}
export {{ name }}={{ value | quote }}
{% endfor %}
{% for name, prefix in site.path_prefixes.items() %}
export {{ name }}={{ prefix | quote }}"{{ "${%s:+:$%s}" | format(name, name) }}"
{% endfor %}

# srun does not inherit --cpus-per-task. Without that option the tasks may use every CPU of the allocation.
cpus_per_task=${SLURM_CPUS_PER_TASK:-$((${SLURM_CPUS_ON_NODE:-1} / ${SLURM_NTASKS_PER_NODE:-1}))}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus_per_task > 0 ? cpus_per_task : 1))}

run_directory={{ run_directory | quote }}
get_checkpoint_signature() { ls -li --full-time "$run_directory"/checkpoint_last*.pt 2>/dev/null; }
initial_signature=$(get_checkpoint_signature)

# On a stop signal all ranks finish their update, save a checkpoint, and exit with status {{ stopped }}.
# A rank that reaches the stall timeout exits with status {{ stalled }}. --kill-on-bad-exit then ends the others,
# even suspended ones: SIGCONT, SIGTERM, and SIGKILL after KillWait. srun returns the highest status of its tasks.
trap 'kill -USR1 $srun_pid' USR1 TERM
srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  {{ command_lines | map("join_arguments") | join(" \\\n    ") }} &
srun_pid=$!
while kill -0 $srun_pid 2>/dev/null; do wait $srun_pid; done # a signal interrupts `wait`
wait $srun_pid
status=$?

case $status in
  0) echo "training is complete" >&2; exit 0 ;;
  {{ user_error }}) echo "not requeued: a retry would repeat the error above" >&2; exit $status ;;
  {{ stalled }}) echo "a rank reached the stall timeout" >&2 ;;
esac

# A canceled job must not be requeued, and SLURM itself requeues a preempted one.
[[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]] || exit $status

# This file has one line for each consecutive attempt that saved no checkpoint.
attempts_file=$run_directory/.attempts-$SLURM_JOB_ID
if [[ $(get_checkpoint_signature) != "$initial_signature" ]]; then
  rm -f "$attempts_file"
elif ! echo $status >>"$attempts_file" || (($(wc -l <"$attempts_file") >= 3)); then
  echo "not requeued: 3 consecutive attempts saved no checkpoint, or the disk is full" >&2
  exit $status
fi
echo "requeueing after exit status $status" >&2
scontrol requeue "$SLURM_JOB_ID"
