//! Everything that differs between platforms: names of programs, libraries and variables, and the pinned wheels.

use std::env::consts::{ARCH, OS};

/// The Python on `PATH` whose pip does the downloading.
pub const PYTHON: &str = by_os("python3", "python3", "python");
/// The interpreter inside a Python virtual environment.
pub const VENV_PYTHON: &str = by_os("bin/python", "bin/python", "Scripts/python.exe");

pub const LOADER_PATH: &str = by_os("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PATH");
pub const PATH_SEPARATOR: &str = by_os(":", ":", ";");
pub const LIBTORCH_LIBRARY: &str = by_os("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll");
pub const ONNX_RUNTIME_LIBRARY: &str =
    by_os("libonnxruntime.so.1.32.0", "libonnxruntime.1.32.0.dylib", "onnxruntime.dll");

const fn by_os(linux: &'static str, macos: &'static str, windows: &'static str) -> &'static str {
    if cfg!(windows) {
        windows
    } else if cfg!(target_os = "macos") {
        macos
    } else {
        linux
    }
}

/// The wheels that make up each runtime on one platform.
pub struct Pins {
    os: &'static str,
    arch: &'static str,
    pub libtorch: &'static [Package],
    pub onnx_runtime: &'static [Package],
}

/// A pinned wheel, and the part of it that a runtime needs.
pub struct Package {
    /// The wheel's file name, which holds its project, version and platform.
    pub wheel: &'static str,
    pub sha256: &'static str,
    /// The folder in the wheel that maps to the runtime's folder.
    pub root: &'static str,
    /// The files and folders to take, relative to `root`.
    pub members: &'static [&'static str],
}

/// The pins for the platform that this program runs on.
pub fn pins() -> Option<&'static Pins> {
    PINS.iter().find(|pins| (pins.os, pins.arch) == (OS, ARCH))
}

// The Linux torch wheels are CUDA builds. Their CPU library needs no GPU or driver, but links two of NVIDIA's libraries.
pub const PINS: &[Pins] = &[
    Pins {
        os: "linux",
        arch: "x86_64",
        libtorch: &[
            Package {
                wheel: "torch-2.16.0-cp311-cp311-manylinux_2_28_x86_64.whl",
                sha256: "0e50a896653ab77ee572147f240692a7917c12ee4834c94c83592ef5767cce55",
                root: "torch",
                members: &["include", "lib/libc10.so", "lib/libgomp.so.1", "lib/libtorch.so", "lib/libtorch_cpu.so"],
            },
            Package {
                wheel: "nvidia_cuda_runtime-13.2.86-py3-none-manylinux2014_x86_64.manylinux_2_17_x86_64.whl",
                sha256: "3498247680dfddce31bad102af7e3e26fc795342a3cac64722bb0fa95e7f60f0",
                root: "nvidia/cu13",
                members: &["lib/libcudart.so.13"],
            },
            Package {
                wheel: "nvidia_cuda_cupti-13.2.86-py3-none-manylinux_2_25_x86_64.whl",
                sha256: "8fa29f15dd8336181f961764d9d95236fc6b931dd0c8fcf8cd70aab0c310b586",
                root: "nvidia/cu13",
                members: &["lib/libcupti.so.13"],
            },
        ],
        onnx_runtime: &[Package {
            wheel: "onnxruntime-1.32.0-cp311-cp311-manylinux_2_28_x86_64.whl",
            sha256: "5a34fc4dfeb5a7b4a74c95dcba1e773d722abda720b474edf1b0c419dc6d163d",
            root: "onnxruntime/capi",
            members: &["libonnxruntime.so.1.32.0", "libonnxruntime_providers_shared.so"],
        }],
    },
    Pins {
        os: "linux",
        arch: "aarch64",
        libtorch: &[
            Package {
                wheel: "torch-2.16.0-cp311-cp311-manylinux_2_28_aarch64.whl",
                sha256: "ff40f0af28a434d5e28112e9d3809b7811fe6ba576129822064e1afb56a1feae",
                root: "torch",
                members: &[
                    "include",
                    "lib/libarm_compute.so",
                    "lib/libarm_compute_graph.so",
                    "lib/libc10.so",
                    "lib/libgfortran.so.5",
                    "lib/libgomp.so.1",
                    "lib/libnvpl_blas_core.so.0",
                    "lib/libnvpl_blas_lp64_gomp.so.0",
                    "lib/libnvpl_lapack_core.so.0",
                    "lib/libnvpl_lapack_lp64_gomp.so.0",
                    "lib/libtorch.so",
                    "lib/libtorch_cpu.so",
                ],
            },
            Package {
                wheel: "nvidia_cuda_runtime-13.2.86-py3-none-manylinux2014_aarch64.manylinux_2_17_aarch64.whl",
                sha256: "37844957894bfdecf90243568d21a2cb251b66106915b71459a23c8e6ef2da69",
                root: "nvidia/cu13",
                members: &["lib/libcudart.so.13"],
            },
            Package {
                wheel: "nvidia_cuda_cupti-13.2.86-py3-none-manylinux_2_25_aarch64.whl",
                sha256: "d9a5c133f73fcb9013f3ada0da6fb54d4117618d81f3f5a0419417ea6ee829d4",
                root: "nvidia/cu13",
                members: &["lib/libcupti.so.13"],
            },
        ],
        onnx_runtime: &[Package {
            wheel: "onnxruntime-1.32.0-cp311-cp311-manylinux_2_28_aarch64.whl",
            sha256: "2303372a85299b6757b0e11e1cbf13e410ddf7e10c37f4b37e99d1c90e7daf7c",
            root: "onnxruntime/capi",
            members: &["libonnxruntime.so.1.32.0", "libonnxruntime_providers_shared.so"],
        }],
    },
    Pins {
        os: "macos",
        arch: "aarch64",
        libtorch: &[Package {
            wheel: "torch-2.16.0-cp311-cp311-macosx_14_0_arm64.whl",
            sha256: "2682f1f53a707df9cbe12c9e0be89c91a005cb64a5a28148cc27413b3f45ad7a",
            root: "torch",
            members: &[
                "include",
                "lib/libc10.dylib",
                "lib/libomp.dylib",
                "lib/libtorch.dylib",
                "lib/libtorch_cpu.dylib",
            ],
        }],
        onnx_runtime: &[Package {
            wheel: "onnxruntime-1.32.0-cp311-cp311-macosx_14_0_arm64.whl",
            sha256: "366b9e53d07812cc5c92822cecf7563b76a8a0f32ba3bb8dd232a206ac3bcb6c",
            root: "onnxruntime/capi",
            members: &["libonnxruntime.1.32.0.dylib"],
        }],
    },
    Pins {
        os: "windows",
        arch: "x86_64",
        libtorch: &[Package {
            wheel: "torch-2.16.0-cp311-cp311-win_amd64.whl",
            sha256: "9ff97d0b776cb7eda3a5a070911598ba10733bc7826ed546886be39701a61bd6",
            root: "torch",
            members: &[
                "include",
                "lib/c10.dll",
                "lib/c10.lib",
                "lib/libiomp5md.dll",
                "lib/libiompstubs5md.dll",
                "lib/torch.dll",
                "lib/torch.lib",
                "lib/torch_cpu.dll",
                "lib/torch_cpu.lib",
                "lib/uv.dll",
            ],
        }],
        onnx_runtime: &[Package {
            wheel: "onnxruntime-1.32.0-cp311-cp311-win_amd64.whl",
            sha256: "d7e0c45cc5f456ad7805e6dd256a7662736cda9c2fd17becae194eb3c2f6df72",
            root: "onnxruntime/capi",
            members: &["onnxruntime.dll", "onnxruntime_providers_shared.dll"],
        }],
    },
];
