//! Every kernel, on every instruction set present, against a naive one at awkward sizes.

mod attention;
mod experts;
mod guards;
mod integers;
mod linear;
mod rig;
mod rows;
