"""The limits that only a whole build meets."""

REST = "buffers: {state: {x: 'f32[1]'}}\ngraphs: {g: [zero: x]}\n"


def test_a_lock_file_too_large_to_read_is_refused_before_any_bundle_is_built(megaaot):
    dims = f"dims: {{a: {list(range(1000))}, b: {list(range(100))}}}\n"
    (megaaot.directory / "m.yaml").write_text(f"name: m\n{dims}{REST}")
    assert "m.lock would be larger than the 16 MiB" in megaaot("build", "m.yaml", code=2).stderr
    assert not megaaot.events("before_build")


def test_a_value_for_a_large_global_is_refused(megaaot):
    source = "__device__ char big[(256 << 20) + 1];\n__global__ void k(int i) { big[i] = 1; }\n"
    (megaaot.directory / "k.cu").write_text(source)
    (megaaot.directory / "m.yaml").write_text(
        f"name: m\nkernels: {{k: {{source: k.cu}}}}\n{REST}"
        "globals: {big: {kernel: k, type: 'u8[268435457]', value: 1}}\n"
    )
    assert "can have at most 256 MiB" in megaaot("build", "m.yaml", code=2).stderr
