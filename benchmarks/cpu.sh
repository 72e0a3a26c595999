#!/usr/bin/env bash
# Regenerates the timing results in this directory that need no GPU. Requires the `bench` extra and an idle machine.
set -euo pipefail
cd "$(dirname "$0")/.."

radioformer bench --device cpu --seconds 0.7 --only '^(estimate|module|attention|points|training)'
radioformer bench --device cpu --seconds 0.7 --only '^(start|guided)' -o benchmarks/cpu-guided.csv
# All runners are limited to AVX2. ONNX Runtime has no such switch, so it is left out.
RADIOFORMER_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
  radioformer bench --device cpu --seconds 0.7 --only 'estimate: .*city, batch (1|16), K 9$' --without ONNX \
  -o benchmarks/cpu-avx2.csv
radioformer bench --resources
