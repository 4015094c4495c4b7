//! Large matrix products on an NVIDIA GPU, through whichever cuBLAS is found at run time.
#![expect(unsafe_code, reason = "cuBLAS is a C library")]

use std::sync::{Arc, LazyLock};

use cudarc::cublas::sys::cublasOperation_t::{self, CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use ndarray::ArrayView2;

use crate::Matrix;

/// With a shorter side than this, copying to the GPU takes longer than multiplying on a core.
const LEAST_SIDE: usize = 96;

static DEVICE: LazyLock<Option<Arc<CudaContext>>> = LazyLock::new(|| {
    // SAFETY: this only loads NVIDIA's own libraries. Without the check, cudarc panics where they are missing.
    let installed = unsafe { cudarc::driver::sys::is_culib_present() && cudarc::cublas::sys::is_culib_present() };
    installed.then(|| CudaContext::new(0).ok()).flatten()
});

thread_local! {
    /// A stream for each thread, so that one's copies overlap another's arithmetic.
    static QUEUE: Option<(Arc<CudaStream>, CudaBlas)> = (|| {
        let stream = DEVICE.as_ref()?.new_stream().ok()?;
        Some((stream.clone(), CudaBlas::new(stream).ok()?))
    })();
}

/// Whether there is a GPU that large products run on.
pub fn uses_gpu() -> bool {
    QUEUE.with(Option::is_some)
}

/// The values of `matrix` on the GPU, how cuBLAS must read them to get its transpose, and their stride.
fn upload(stream: &Arc<CudaStream>, matrix: ArrayView2<f32>) -> Option<(CudaSlice<f32>, cublasOperation_t, i32)> {
    let (stored, operation) = if matrix.strides()[1] == 1 { (matrix, CUBLAS_OP_N) } else { (matrix.t(), CUBLAS_OP_T) };
    let values = stream.clone_htod(stored.as_standard_layout().as_slice()?).ok()?;
    Some((values, operation, stored.ncols().try_into().ok()?))
}

/// `a b`, or `None` if the CPU should do it: the product is small, or there is no GPU or no room on it.
pub(crate) fn product(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Option<Matrix> {
    let ((rows, depth), columns) = (a.dim(), b.ncols());
    assert_eq!(depth, b.nrows());
    if rows.min(depth).min(columns) < LEAST_SIDE {
        return None;
    }
    QUEUE.with(|queue| {
        let (stream, blas) = queue.as_ref()?;
        // cuBLAS is column-major, so it is asked for `bᵀ aᵀ`.
        let ((first, transa, lda), (second, transb, ldb)) = (upload(stream, b)?, upload(stream, a)?);
        let (m, n, k) = (columns.try_into().ok()?, rows.try_into().ok()?, depth.try_into().ok()?);
        let config = GemmConfig { transa, transb, m, n, k, alpha: 1.0, lda, ldb, beta: 0.0, ldc: m };
        let mut out = stream.alloc_zeros::<f32>(rows * columns).ok()?;
        // SAFETY: the three buffers hold exactly the matrices that `config` describes.
        unsafe { blas.gemm(config, &first, &second, &mut out) }.ok()?;
        let values = stream.clone_dtoh(&out).ok()?;
        stream.synchronize().ok()?;
        Matrix::from_shape_vec((rows, columns), values).ok()
    })
}
