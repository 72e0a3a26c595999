#!/usr/bin/env bash
# Builds, tests, times, tunes, sanitizes and trains on a GPU, with no network, in at most 20 minutes.
#
#   [RADIOFORMER_SET=DPM.h5] benchmarks/gpu.sh OUTPUT_DIRECTORY [STAGE...]
#
# Each stage has a timeout and writes to OUTPUT_DIRECTORY as it goes; a failed stage does not stop the next.
# STRETCH=3 triples the timeouts. `compare` and `train` need RADIOFORMER_SET, a set made by `radioformer data`.
# Without a GPU the stages run as a smoke test on the CPU, with small sizes and longer timeouts.
set -uo pipefail
all_stages=(build test timeline bench tune compiled sanitize compare train)

mkdir -p "${1:?usage: benchmarks/gpu.sh OUTPUT_DIRECTORY [STAGE...], with stages among ${all_stages[*]}}"
output_directory=$(realpath "$1")
shift
stages=("${@:-${all_stages[@]}}")
set_path=${RADIOFORMER_SET:+$(realpath "$RADIOFORMER_SET")}
cd "$(dirname "$0")/.." || exit
export PYTHONUNBUFFERED=1
radioformer=(python -m radioformer_fast)

if python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  has_gpu=1
  timeout_factor=${STRETCH:-1}
  bench_options=(--seconds 0.07)
  tune_seconds=$((70 * timeout_factor))
  compared_map_count=1200
  train_options=(--compile --minutes $((5 * timeout_factor)) --cities 64 --views 3000 --every 3000)
else
  has_gpu=0
  timeout_factor=${STRETCH:-5}
  bench_options=(--seconds 0 --quick)
  tune_seconds=5
  compared_map_count=2
  train_options=(--minutes 0.2 --cities 8 --views 2)
fi
geo_tests=(--ignore tests/survey --ignore tests/bench/test_accuracy_studies.py) # these need the geo extra
kernel_cases='^points|^attention: (points|.*batch 256(, K 9)?(, with backward)?$)'
# Compiling a competitor takes longer than all the timing, so only these cases include torch.compile.
compiled_cases=('^estimate: new city, batch 1, K 9$' '^estimate: new city, batch 256, K 9$' '^training')

run_with_timeout() { timeout --kill-after 2 $(($1 * timeout_factor)) "${@:2}"; }

require_set() {
  [[ -f $set_path ]] || {
    echo "this stage needs RADIOFORMER_SET to name a set, but it is '$set_path'"
    return 1
  }
}

run_build() {
  run_with_timeout 50 python -m pip install -q --no-index --no-build-isolation --no-deps --ignore-requires-python -e .
}

# During the tests, the competitors compile into Inductor's cache for the stage `compiled`.
run_test() {
  if ((has_gpu)) && [[ " ${stages[*]} " == *" compiled "* ]]; then
    for index in "${!compiled_cases[@]}"; do
      run_with_timeout 170 "${radioformer[@]}" bench --seconds 0 --only "${compiled_cases[index]}" \
        -o "$temporary_directory/$index.csv" >"$output_directory/precompile-$index.txt" 2>&1 &
    done
  fi
  run_with_timeout 170 "${radioformer[@]}" info &
  OMP_NUM_THREADS=1 run_with_timeout 170 python -m pytest -q --tb=short -m 'not host_only' "${geo_tests[@]}"
  local status=$?
  wait
  return $status
}

run_timeline() {
  run_with_timeout 40 "${radioformer[@]}" bench "${bench_options[@]}" --timeline \
    --only '^(estimate|guided): new city, batch (1|256), K 9$' -o "$output_directory/cuda-timeline.csv"
}

run_bench() {
  run_with_timeout 50 "${radioformer[@]}" bench "${bench_options[@]}" --only '^(estimate|guided)' --without compile \
    -o "$output_directory/cuda.csv"
  local status=$?
  run_with_timeout 60 "${radioformer[@]}" bench "${bench_options[@]}" --only "$kernel_cases" \
    -o "$output_directory/cuda-kernels.csv" && return $status
}

run_tune() {
  TRITON_INTERPRET=$((!has_gpu)) run_with_timeout 90 "${radioformer[@]}" bench --tune "$tune_seconds" \
    -o "$output_directory/tiles.json"
  local status=$?
  if ((has_gpu)) && [[ -f $output_directory/tiles.json ]]; then cp "$output_directory/tiles.json" kernels/gpu/; fi
  return $status
}

run_compiled() {
  local IFS='|'
  run_with_timeout 140 "${radioformer[@]}" bench "${bench_options[@]}" --only "${compiled_cases[*]}" \
    -o "$output_directory/cuda-compiled.csv"
}

run_sanitize() {
  local sanitizer=()
  if ((has_gpu)); then sanitizer=(compute-sanitizer --error-exitcode 1); fi
  # Without the caching allocator the sanitizer knows each tensor's bounds, but no graph can be captured.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 RADIOFORMER_SELF_CHECK=0 run_with_timeout 100 "${sanitizer[@]}" \
    python -m pytest -q --tb=short -n 0 -m sanitize -k 'not (flash or xformers or reference-)' "${geo_tests[@]}"
}

run_compare() {
  require_set && run_with_timeout 60 python benchmarks/devices.py "$set_path" "$output_directory/devices.csv" \
    $compared_map_count
}

run_train() {
  require_set && run_with_timeout 440 "${radioformer[@]}" train "$set_path" -o "$output_directory/run" \
    --start paper --simulated 0.125 --rate 0.0015 "${train_options[@]}"
}

temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
has_failed=0
for stage in "${stages[@]}"; do
  start_seconds=$SECONDS
  "run_$stage" 2>&1 | tee -a "$output_directory/log.txt"
  status=$?
  echo "== $stage: exit $status after $((SECONDS - start_seconds)) s" | tee -a "$output_directory/log.txt"
  has_failed=$((has_failed || status))
done
exit $has_failed
