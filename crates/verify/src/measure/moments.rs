//! Sums of products, from which the cosine, the norms and the distance of two runs of numbers follow.

use ndarray::aview1;

/// Elements that are summed in f32 before the sum goes on in f64.
const STRIP: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub struct Moments {
    pub count: u64,
    products: f64,
    export_squares: f64,
    reference_squares: f64,
}

impl Moments {
    /// With `centre`, each side's mean is taken off first.
    pub fn of(export: &[f32], reference: &[f32], centre: bool) -> Self {
        let mut sums = Self::default();
        if !centre {
            for (export, reference) in export.chunks(STRIP).zip(reference.chunks(STRIP)) {
                sums.add(export, reference);
            }
            return sums;
        }
        let [export_mean, reference_mean] =
            [export, reference].map(|values| aview1(values).sum() / values.len() as f32);
        let mut buffers = [[0.0; STRIP]; 2];
        let [export_buffer, reference_buffer] = &mut buffers;
        for (export, reference) in export.chunks(STRIP).zip(reference.chunks(STRIP)) {
            sums.add(less(export, export_mean, export_buffer), less(reference, reference_mean, reference_buffer));
        }
        sums
    }

    fn add(&mut self, export: &[f32], reference: &[f32]) {
        let (export, reference) = (aview1(export), aview1(reference));
        self.count += export.len() as u64;
        self.products += f64::from(export.dot(&reference));
        self.export_squares += f64::from(export.dot(&export));
        self.reference_squares += f64::from(reference.dot(&reference));
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            products: self.products + other.products,
            export_squares: self.export_squares + other.export_squares,
            reference_squares: self.reference_squares + other.reference_squares,
        }
    }

    pub fn cosine(&self) -> f64 {
        let are_equal = self.products == self.export_squares && self.products == self.reference_squares;
        let norms = (self.export_squares * self.reference_squares).sqrt();
        if are_equal { 1.0 } else { self.products / norms.max(f64::MIN_POSITIVE) }
    }

    /// The export's norm over the reference's.
    pub fn norm_ratio(&self) -> f64 {
        let are_equal = self.export_squares == self.reference_squares;
        if are_equal { 1.0 } else { (self.export_squares / self.reference_squares).sqrt().min(f64::MAX) }
    }

    /// The root mean square of the reference's values.
    pub fn reference_size(&self) -> f64 {
        (self.reference_squares / self.count.max(1) as f64).sqrt()
    }

    /// The root mean square of the differences. It is not a number if a sum has overflowed.
    pub fn error(&self) -> f64 {
        let squares = self.export_squares + self.reference_squares - 2.0 * self.products;
        (squares.abs() / self.count.max(1) as f64).sqrt()
    }
}

fn less<'b>(values: &[f32], mean: f32, buffer: &'b mut [f32]) -> &'b [f32] {
    for (centred, value) in buffer.iter_mut().zip(values) {
        *centred = value - mean;
    }
    &buffer[..values.len()]
}
