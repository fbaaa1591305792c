//! Every kernel, on every instruction set present, against a naive one at awkward sizes.

mod attention;
mod experts;
mod guards;
mod integers;
mod linear;
mod low_rank;
mod recurrent;
mod rig;
mod rows;
