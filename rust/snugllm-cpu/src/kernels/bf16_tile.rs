//! The register tile for bf16 weights and inputs that are rounded to bf16.
//!
//! A CPU that multiplies pairs of those does twice as many as of floats. The sums are floats.

use super::fetch::{Fetch, span_pages};
use super::prepare::Rows;
use super::tile::{Band, Tile, for_shape};
use crate::matrix::{Kind, Matrix};
use crate::simd::{LANES, Simd, vectorized};

/// The bytes of one row's 16 inputs, which meet 8 lines of a panel.
const STEP_BYTES: usize = 2 * LANES;

/// Multiplies rows that were prepared for `matrix` by a band of its panels.
pub(super) fn multiply<S: Simd>(
    s: S,
    matrix: &Matrix,
    band: &Band,
    fetch: &Fetch,
    x: Rows,
    out: &mut Tile,
) {
    assert!(s.bf16() && x.recipe.is_bf16());
    if const { S::MAY_BF16 } {
        for_shape!(S, x.count, 0, R, P, _half => panels::<S, R, P>(s, matrix, band, fetch, x.start, out))
    }
}

fn panels<S: Simd, const R: usize, const P: usize>(
    s: S,
    matrix: &Matrix,
    band: &Band,
    fetch: &Fetch,
    x: *const u8,
    out: &mut Tile,
) {
    let panels: [*const u8; P] = std::array::from_fn(|p| matrix.panel(band[p]));
    let num_steps = matrix.padded_inputs / LANES;
    // SAFETY: the walk follows the layouts of the panels and of `R` prepared rows.
    vectorized!(s, unsafe {
        let fetch = *fetch;
        let (mut sums, mut ahead) = ([[s.splat(0.0); P]; R], fetch.offset(0));
        for step in 0..num_steps {
            let (x, at) = (x.add(step * R * STEP_BYTES), step * 8 * 64);
            let wanted = fetch.lines(s, panels, ahead, 8, span_pages(Kind::Bf16, R));
            macro_rules! lines {
                ($($line:literal)*) => {$(
                    let mut weights = [s.splat_int(0); P];
                    for p in 0..P {
                        let line = panels[p].add(at + 64 * $line);
                        if S::SPLITS_STREAMS { wanted.ask(s, p, $line) } else { s.fetch(panels[p].wrapping_add(ahead)) }
                        s.fetch_near(line);
                        weights[p] = s.load_int(line);
                    }
                    ahead += fetch.step(64);
                    for r in 0..R {
                        let inputs = s.splat_int(x.add(r * STEP_BYTES + 4 * $line).cast::<i32>().read());
                        for p in 0..P {
                            sums[r][p] = s.dot_bf16(sums[r][p], weights[p], inputs);
                        }
                    }
                )*};
            }
            lines!(0 1 2 3 4 5 6 7);
        }
        for r in 0..R {
            for p in 0..P {
                s.write(&mut out.0[r][p], sums[r][p]);
            }
        }
    })
}
