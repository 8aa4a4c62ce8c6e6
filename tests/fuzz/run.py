"""Fuzzes the decoders with libFuzzer, under ASan and UBSan. `make fuzz` runs this.

The kernels borrow functions from Python's extension modules, so libFuzzer runs inside a Python
process. It needs Linux, and clang with its runtime libraries.
"""

import argparse
import ctypes
import io
import os
import platform
import runpy
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
NATIVE = HERE.parents[1] / "jaxdata/native"
KINDS = {"png": 3, "jpeg": 1, "webp": 5}
# These files never see an encoded image.
UNUSED = {"tensorflow", "pool", "layouts", "replay", "gather", "pad", "shrink"}
UNUSED |= {"transform", "blur", "enhance", "lookup", "warp"}
# These do the same arithmetic on any pixels, so following their coverage would only cost time.
UNGUIDED = {"resize", "lines", "lines_avx512", "checksums", "dct", "chroma", "png_filters"}
FLAGS = ["-std=gnu11", "-O1", "-g", "-fPIC", "-fvisibility=hidden", "-fno-omit-frame-pointer"]
FLAGS += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{NATIVE}"]
FLAGS += ["-msse4.1"] * (platform.machine() == "x86_64")


def runtime(name):
    """The path of one of clang's runtime libraries, which has two ways of naming them."""
    folder = subprocess.check_output(["clang", "--print-runtime-dir"], text=True).strip()
    stem, suffix = name.split(".")
    names = f"libclang_rt.{stem}-{platform.machine()}.{suffix}", f"libclang_rt.{name}"
    paths = [x / n for x in (Path(folder), Path(folder).parent / "linux") for n in names]
    if found := [path for path in paths if path.exists()]:
        return str(found[0])
    sys.exit(f"clang has no {names[0]}. On Debian, install libclang-rt-dev.")


def build(folder):
    def compiled(source):
        guided = ["-fsanitize=fuzzer-no-link", "-fno-sanitize-coverage=stack-depth"]
        flags = FLAGS + guided * (source.stem not in UNGUIDED)
        subprocess.check_call(["clang", *flags, "-c", source, "-o", folder / f"{source.stem}.o"])
        return folder / f"{source.stem}.o"

    sources = [HERE / "decoders.c", *(x for x in NATIVE.glob("*.c") if x.stem not in UNUSED)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [*pool.map(compiled, sources), runtime("fuzzer_no_main.a")]
    # Without -Bsymbolic, ASan's empty coverage hooks would take the place of libFuzzer's.
    flags = ["-shared", "-Wl,-Bsymbolic", "-l:libstdc++.so.6", "-lm"]
    subprocess.check_call(["clang", *objects, *flags, "-o", folder / "decoders.so"])


def files_of(target):
    """Yields small sound files of every kind that a target's decoder takes."""
    sys.path.insert(0, str(HERE.parent))
    from image_support import OTHER_SCANS, Image, any_png, encode, every_png, np, picture

    from jaxdata.codecs.tiles import encode_tiles

    pictures = picture(37, 53), picture(9, 17, 1), picture(40, 33, 2)[..., 0]
    if target == "png":
        yield from (*every_png(19, 21), *every_png(3, 2), *(encode(x, "PNG") for x in pictures))
        yield from (any_png(np.arange(600).reshape(20, 30, 1) * 99, 16, 0, x) for x in (0, 1))
        yield encode(np.zeros((200, 700, 3), np.uint8), "PNG")  # This takes two bands.
    elif target == "webp":
        for pixels in (*pictures, picture(20, 24)[..., [0, 1, 2, 0]]):
            yield from (encode(pixels, "WEBP", lossless=x) for x in (False, True))
    else:
        large = np.kron(picture(8, 8), np.ones((224, 224, 1), np.uint8))  # It is decoded reduced.
        for progressive in (False, True):
            yield encode(large, progressive=progressive, optimize=True, quality=5)
            for options in ({}, {"optimize": True, "quality": 98}, {"restart_marker_blocks": 2}):
                for pixels, subsampling in zip(pictures * 2, (2, 1, 0, 0, 2), strict=False):
                    yield encode(
                        pixels, subsampling=subsampling, progressive=progressive, **options
                    )
        (exif := Image.Exif()).update({0x010F: "A camera's maker", 0x0112: 6})
        yield encode(pictures[1], exif=exif, xmp=b"<x/>", comment="A comment")
        yield from (path.read_bytes() for path in OTHER_SCANS)
        yield encode(picture(64, 96), quality=100, subsampling=0)  # This takes two windows.
        yield from (encode_tiles(pixels, None, 80).stored for pixels in pictures[:2])


def write_seeds(target, folder):
    """Puts the `Choices` of `decoders.c` in front of each file. Restart markers suggest tiles."""
    import numpy as np
    from PIL import Image

    random = np.random.default_rng(0)
    for number, data in enumerate(files_of(target)):
        width, height = Image.open(io.BytesIO(data)).size
        # A large JPEG is reduced only under the first filters, by how far its crops are scaled.
        is_large = width * height > 3e6
        choices = b"\xff\xdd" in data, number, 0 if is_large else number, number // 2, 15, 15
        for scaled in (24, 170, 255) if is_large else [number % 4 * 8]:
            crops = [n for _ in range(4) for n in (random.integers(256), 200, scaled, 0)]
            head = struct.pack("<2H22B", height - 1, width - 1, *choices, *crops)
            (folder / f"{number}-{scaled}").write_bytes(head + data)


def fuzz(target, folder, seconds):
    """Runs one target in this process, which has ASan. libFuzzer ends the process."""
    del os.environ["LD_PRELOAD"]  # The program that puts names in a report would hang with it.
    link = runpy.run_path(str(NATIVE.parent / "codecs/native.py"))["link"]
    library = link(ctypes.CDLL(str(folder / "decoders.so")))
    ctypes.c_int.in_dll(library, "fuzzed_kind").value = KINDS[target]
    library.try_input.argtypes = [ctypes.c_char_p, ctypes.c_size_t]
    library.try_input.restype = ctypes.c_bool
    for seed in (folder / "seeds").iterdir():
        if not library.try_input(data := seed.read_bytes(), len(data)):
            sys.exit(f"The seed {seed} was not decoded.")
    words = [sys.argv[0], f"-max_total_time={seconds}", "-seed=1", "-max_len=32768", "-timeout=60"]
    words += ["-verbosity=0", "-print_funcs=0", "-print_final_stats=1", "-detect_leaks=0"]
    words += ["-entropic_scale_per_exec_time=1"]  # Otherwise the few large seeds take all the time.
    words += [f"-artifact_prefix={folder}/", f"{folder}/corpus", f"{folder}/seeds"]
    sys.exit(
        library.fuzz(len(words), (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words)))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"Any of {list(KINDS)}. All by default.")
    parser.add_argument("--seconds", type=int, default=4, help="How long each target runs.")
    parser.add_argument("--folder", type=Path, default="build/fuzz", help="Where inputs are kept.")
    parser.add_argument("--is_child", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.is_child:
        fuzz(given.targets[0], given.folder, given.seconds)
    targets = given.targets or list(KINDS)
    # Python frees little at exit, so leaks show only against libFuzzer's limit on memory.
    sanitizers = {
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=512",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # Runs of different targets may go on side by side, so each has its own build.
    (built := given.folder / "-".join(targets)).mkdir(parents=True, exist_ok=True)
    build(built)
    for target in targets:
        print(f"== {target}", flush=True)
        for name in ("seeds", "corpus"):
            (given.folder / target / name).mkdir(parents=True, exist_ok=True)
        if built != (folder := given.folder / target):
            (folder / "decoders.so").write_bytes((built / "decoders.so").read_bytes())
        write_seeds(target, folder / "seeds")
        flags = ["--is_child", f"--folder={folder}", f"--seconds={given.seconds}"]
        command = [sys.executable, __file__, target, *flags]
        # libFuzzer's thread-local variables have no room unless it is loaded at the start too.
        env = os.environ | sanitizers | {"LD_PRELOAD": f"{runtime('asan.so')}:{folder}/decoders.so"}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE) as child:
            # libFuzzer ends with hundreds of lines that suggest a dictionary.
            for line in (x for x in child.stderr if b"# Uses: " not in x and x[:6] != b"######"):
                print(line.decode(errors="replace"), end="", flush=True)
        if child.returncode:
            sys.exit(f"Fuzzing {target} failed. Any input that was at fault is in {folder}.")


if __name__ == "__main__":
    main()
