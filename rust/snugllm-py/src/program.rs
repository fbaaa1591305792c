//! Reads a program from the plain lists and dicts that `snugllm.backends.cpu.lowering` makes.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use snugllm_cpu::Activation;
use snugllm_cpu::program::{Buffer, Home, Indices, Norm, Op, Program, Projection, Value};

/// A row count, a width, and a region and column unless it is the output.
type BufferFields = (usize, usize, Option<(usize, usize)>);

#[derive(FromPyObject)]
pub struct Lowered<'py> {
    region_widths: Vec<usize>,
    buffers: Vec<BufferFields>,
    float_inputs: Vec<usize>,
    index_inputs: Vec<(usize, usize)>,
    ops: Vec<(String, Bound<'py, PyAny>)>,
}

impl Lowered<'_> {
    pub fn into_program(self) -> PyResult<Program> {
        let buffer = |(rows, width, place): BufferFields| Buffer {
            rows,
            width,
            home: place.map_or(Home::Output, |(region, column)| Home::Arena { region, column }),
        };
        Ok(Program {
            region_widths: self.region_widths,
            buffers: self.buffers.into_iter().map(buffer).collect(),
            float_inputs: self.float_inputs,
            index_inputs: self
                .index_inputs
                .into_iter()
                .map(|(rows, width)| Indices { rows, width })
                .collect(),
            ops: self
                .ops
                .into_iter()
                .map(|(name, fields)| Fields(fields).op(&name))
                .collect::<PyResult<_>>()?,
        })
    }
}

pub fn unknown(what: &str, name: &str) -> PyErr {
    PyValueError::new_err(format!("unknown {what} {name:?}"))
}

fn activation(name: String) -> PyResult<Activation> {
    match name.as_str() {
        "silu" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_tanh" => Ok(Activation::GeluTanh),
        "relu2" => Ok(Activation::Relu2),
        other => Err(unknown("activation", other)),
    }
}

/// One op's fields, named as in `snugllm.graph.ops`.
struct Fields<'py>(Bound<'py, PyAny>);

impl<'py> Fields<'py> {
    fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<T> {
        self.0.get_item(name)?.extract().map_err(Into::into)
    }

    fn value(&self, name: &str) -> PyResult<Value> {
        self.get(name).map(|(buffer, start, width)| Value { buffer, start, width })
    }

    fn projection(&self, matrix: &str, bias: &str) -> PyResult<Projection> {
        Ok(Projection { matrix: self.get(matrix)?, bias: self.get(bias)? })
    }

    fn norm(&self) -> PyResult<Norm> {
        let centred = self.get::<String>("kind")? == "layer";
        Ok(Norm {
            centred,
            weight: self.get("weight")?,
            bias: self.get("bias")?,
            eps: self.get("eps")?,
        })
    }

    fn op(&self, name: &str) -> PyResult<Op> {
        let (out, x, scale) = (|| self.value("out"), || self.value("x"), || self.get("scale"));
        Ok(match name {
            "Embed" => Op::Embed {
                out: out()?,
                ids: self.get("ids")?,
                matrix: self.get("weight")?,
                scale: scale()?,
                first_id: self.get("first_id")?,
            },
            "Linear" => {
                let parts =
                    self.get::<Vec<_>>("weights")?.into_iter().zip(self.get::<Vec<_>>("biases")?);
                Op::Linear {
                    out: out()?,
                    x: x()?,
                    parts: parts.map(|(matrix, bias)| Projection { matrix, bias }).collect(),
                    activation: self.get::<Option<_>>("activation")?.map(activation).transpose()?,
                    scale: scale()?,
                }
            }
            "GatedLinear" => Op::GatedLinear {
                out: out()?,
                x: x()?,
                gate: self.projection("gate", "gate_bias")?,
                up: self.projection("up", "up_bias")?,
                activation: activation(self.get("activation")?)?,
            },
            "Norm" => Op::Norm { out: out()?, x: x()?, norm: self.norm()? },
            "Add" => Op::Add {
                out: out()?,
                residual: self.value("residual")?,
                x: x()?,
                scale: scale()?,
                weight: self.get("weight")?,
            },
            "AddNorm" => Op::AddNorm {
                out: out()?,
                total: self.value("total")?,
                residual: self.value("residual")?,
                x: x()?,
                scale: scale()?,
                norm: self.norm()?,
            },
            "Rope" => {
                Op::Rope { x: x()?, table: self.value("table")?, head_size: self.get("head_size")? }
            }
            "WriteKV" => Op::WriteKv {
                keys: self.value("keys")?,
                values: self.value("vals")?,
                slots: self.get("slots")?,
                group: self.get("group")?,
                layer: self.get("layer")?,
            },
            "PagedAttention" => Op::PagedAttention {
                out: out()?,
                queries: self.value("queries")?,
                group: self.get("group")?,
                layer: self.get("layer")?,
                scale: scale()?,
            },
            "Attention" => Op::Attention {
                out: out()?,
                queries: self.value("queries")?,
                keys: self.value("keys")?,
                values: self.value("vals")?,
                segments: self.get("segments")?,
                head_size: self.get("head_size")?,
                scale: scale()?,
            },
            "TakeRows" => Op::TakeRows { out: out()?, x: x()?, indices: self.get("indices")? },
            "MeanRows" => Op::MeanRows { out: out()?, x: x()?, indices: self.get("indices")? },
            "PutRows" => {
                Op::PutRows { x: x()?, rows: self.value("rows")?, indices: self.get("indices")? }
            }
            "AllReduce" => Op::Exchange { out: x()?, x: x()? },
            "AllGather" => Op::Exchange { out: out()?, x: x()? },
            other => return Err(unknown("op", other)),
        })
    }
}
