"""Our decoding of every GGUF type against llama.cpp's `gguf` package: check_gguf.py CROSS_CHECK_BINARY."""

import subprocess
import sys
import tempfile

import gguf
import numpy as np

KINDS = (
    "F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S "
    "IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4 NVFP4"
)


def check(binary: str, kind: gguf.GGMLQuantizationType, path: str) -> None:
    """Random bytes reach every code of a type. Blocks whose scale is not a sane number are left out."""
    blocks = np.random.default_rng(kind).integers(0, 256, (2048, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[(np.abs(gguf.dequantize(blocks, kind)) < 1e30).all(axis=1)]
    expected = gguf.dequantize(blocks, kind)
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("blocks", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    found = np.frombuffer(subprocess.check_output([binary, "--decode", path]), np.float32).reshape(expected.shape)
    assert len(blocks) > 1000, kind.name
    assert (np.abs(found - expected) <= 1e-6 * np.abs(expected).max(axis=1, keepdims=True)).all(), kind.name


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in KINDS.split():
            check(sys.argv[1], gguf.GGMLQuantizationType[name], f"{folder}/{name}.gguf")
    print(f"gguf: {len(KINDS.split())} passed, 0 failed")
