//! Builds the executor and the model from a folder's description.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use snugllm_cpu::program::Home;
use snugllm_cpu::{Executor, Format, Isa, Kind, KvGroup, KvType, Pool, ScaleType};
use snugllm_store::{Extent, Store};

use super::description::{self, Description, Place, Weights, damaged, file_in};
use super::sizes::{BLOCK_SIZE, Sizes};
use crate::{Decoder, Error, Input, Model, Result};

/// Vectors share extents of a few hundred KiB.
const LARGEST_VECTOR_EXTENT: usize = 16 << 20;

pub(super) fn load(
    folder: &Path,
    model: Description,
    sizes: &Sizes,
    num_threads: usize,
) -> Result<(Executor, Model)> {
    let blame = |error: Error| match error {
        Error::Invalid(_)
        | Error::Cpu(snugllm_cpu::Error::Invalid(_) | snugllm_cpu::Error::Op { .. }) => {
            damaged(&folder.join(description::FILE), error)
        }
        Error::Cpu(snugllm_cpu::Error::Store(error)) => match error {
            snugllm_store::Error::Read { path, source } => Error::Read { path, source },
            snugllm_store::Error::Damaged { path, offset } => {
                damaged(&path, format!("the piece at byte {offset} fails its checksum"))
            }
            snugllm_store::Error::Invalid(reason) => damaged(folder, reason),
            other => snugllm_cpu::Error::from(other).into(),
        },
        other => other,
    };
    let pool = Pool::new(num_threads, &[], true)?;
    build(folder, model, sizes, pool).map_err(blame)
}

fn build(
    folder: &Path,
    model: Description,
    sizes: &Sizes,
    pool: Pool,
) -> Result<(Executor, Model)> {
    let Description { decoder, head, rotaries, .. } = model;
    let group = |(group, &num_blocks): (&description::KvGroup, &usize)| KvGroup {
        kind: if model.has_wide_keys { KvType::F32 } else { KvType::F16 },
        num_layers: group.num_layers,
        num_heads: group.num_kv_heads,
        head_size: group.head_size,
        block_size: BLOCK_SIZE,
        num_blocks,
        window: group.window,
        cross_tokens: None,
    };
    let groups: Vec<_> = model.kv_groups.iter().zip(&sizes.num_blocks).map(group).collect();
    let mut executor = Executor::new(Isa::best(), pool, 0, &groups)?;
    executor.reserve_states(sizes.state_slots, model.state_floats)?;
    add_weights(&mut executor, folder, &model.weights, sizes)?;
    executor.lend_idle_memory(sizes.arena_bytes, 0)?;

    let inputs = |names: &[String]| -> Result<Vec<_>> {
        let find = |name: &String| {
            let found = Input::named(name).or(rotaries.get(name).cloned().map(Input::Rotary));
            found.ok_or_else(|| Error::Invalid(format!("the input {name:?} is unknown")))
        };
        names.iter().map(find).collect()
    };
    let output_width = |traced: &description::Traced| {
        let output = traced.program.buffers.iter().find(|buffer| buffer.home == Home::Output);
        output.map_or(0, |buffer| buffer.width)
    };
    if output_width(&head) != model.vocab_size {
        return Err(Error::Invalid("the head does not give the vocabulary".into()));
    }
    let call = Decoder {
        inputs: inputs(&decoder.inputs)?,
        measures: inputs(&decoder.measures)?,
        output_width: output_width(&decoder),
        hidden: decoder.columns.0..decoder.columns.1,
        program: executor.add_program(decoder.program)?,
    };
    let head = executor.add_program(head.program)?;
    Ok((executor, Model::new(call, head, model.vocab_size, sizes.logits_rows)?))
}

fn add_weights(
    executor: &mut Executor,
    folder: &Path,
    weights: &Weights,
    sizes: &Sizes,
) -> Result<()> {
    let paths =
        weights.files.iter().map(|name| file_in(folder, name)).collect::<Result<Vec<_>>>()?;
    let mut used: Vec<_> = weights.matrices.iter().map(|&((extent, _), ..)| extent).collect();
    used.sort_unstable();
    used.dedup();
    let extent = |&number: &usize| {
        let each = entry(&weights.extents, number)?;
        Ok(Extent {
            file: each.file,
            offset: each.offset,
            len: each.num_bytes,
            piece_bytes: each.piece_bytes,
            checksums: each.checksums.clone(),
            is_paged: each.may_be_paged && sizes.paged_bytes > 0,
        })
    };
    let (extents, threads) =
        (used.iter().map(extent).collect::<Result<_>>()?, executor.pool().num_threads());
    let store = Store::open(&paths, extents, sizes.pool_bytes, threads, false);
    executor.attach(store.map_err(snugllm_cpu::Error::from)?)?;

    let mut words = Words { paths: &paths, extents: &weights.extents, held: None };
    for &(place, len) in &weights.vectors {
        executor.add_vector(words.read(place, len)?.map(f32::from_bits).collect());
    }
    for &((extent, start), format, shape, order) in &weights.matrices {
        let order =
            order.map(|place| words.read(place, shape[1]).map(Vec::from_iter)).transpose()?;
        let place = (used.partition_point(|&each| each < extent), start);
        executor.add_stored_matrix(
            convert(entry(&weights.formats, format)?)?,
            shape,
            order,
            place,
        )?;
    }
    Ok(())
}

fn entry<T>(list: &[T], number: usize) -> Result<&T> {
    list.get(number).ok_or_else(|| Error::Invalid(format!("a list has no entry {number}")))
}

fn convert(given: &description::Format) -> Result<Format> {
    let unknown = || Error::Invalid(format!("the format {:?} is unknown", given.kind));
    let format = Format {
        kind: Kind::named(&given.kind).ok_or_else(unknown)?,
        group_size: given.group_size,
        scale_type: ScaleType::named(&given.scale_type).ok_or_else(unknown)?,
        has_zeros: given.has_zeros,
        has_offsets: given.has_offsets,
        subgroup_size: given.subgroup_size,
        table: given.table.unwrap_or_default(),
    };
    format.check()?;
    Ok(format)
}

/// Reads vectors and column orders, keeping the last extent that it checked.
struct Words<'a> {
    paths: &'a [PathBuf],
    extents: &'a [description::Extent],
    held: Option<(usize, Vec<u8>)>,
}

impl Words<'_> {
    fn read(&mut self, (number, start): Place, len: usize) -> Result<impl Iterator<Item = u32>> {
        let held = self.held.take().filter(|held| held.0 == number);
        let held = held.map_or_else(|| self.fetch(number).map(|bytes| (number, bytes)), Ok)?;
        let words =
            self.held.insert(held).1.get(start..).and_then(|it| it.as_chunks().0.get(..len));
        let words = words.ok_or_else(|| Error::Invalid("a vector overruns its extent".into()))?;
        Ok(words.iter().copied().map(u32::from_le_bytes))
    }

    fn fetch(&self, number: usize) -> Result<Vec<u8>> {
        let extent = entry(self.extents, number)?;
        let path = entry(self.paths, extent.file)?;
        let mut bytes = vec![0; extent.num_bytes.min(LARGEST_VECTOR_EXTENT)];
        let read = File::open(path).and_then(|mut file| {
            file.seek(SeekFrom::Start(extent.offset))?;
            file.read_exact(&mut bytes)
        });
        read.map_err(|source| Error::Read { path: path.clone(), source })?;
        let checksums = bytes.chunks(extent.piece_bytes.max(1)).map(crc32fast::hash);
        if !checksums.eq(extent.checksums.iter().copied()) {
            return Err(damaged(
                path,
                format!("the piece at byte {} fails its checksum", extent.offset),
            ));
        }
        Ok(bytes)
    }
}
