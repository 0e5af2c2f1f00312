//! Puts a case on a device and runs it.

use super::{Case, Contents};
use crate::backend::{Address, Device, ExecutableId};
use crate::error::Result;
use crate::kernel::Dispatch;

/// Lays the rows of a case's first buffer far apart, in a large region of which nothing else is touched.
#[derive(Debug, Clone)]
pub(super) struct Spread {
    pub rows: usize,
    pub row_bytes: usize,
    pub stride_bytes: usize,
    /// Those of the case, with that stride.
    pub dispatches: Vec<Dispatch>,
}

impl Spread {
    pub fn region_bytes(&self) -> usize {
        (self.rows - 1) * self.stride_bytes + self.row_bytes
    }
}

/// Each buffer has a region of its own, so that a device that checks bounds sees an overrun.
struct Loaded {
    executable: ExecutableId,
    places: Vec<Place>,
}

struct Place {
    start: Address,
    row_bytes: usize,
    stride_bytes: usize,
}

impl Place {
    fn rows(&self) -> impl Iterator<Item = Address> {
        (0..).map(|row| Address { offset: row * self.stride_bytes, ..self.start })
    }
}

impl Loaded {
    fn new(device: &mut dyn Device, case: &Case, spread: Option<&Spread>) -> Result<Self> {
        let mut places = Vec::new();
        for data in &case.buffers {
            let (bytes, row_bytes, stride_bytes) = match spread.filter(|_| places.is_empty()) {
                Some(spread) => (spread.region_bytes(), spread.row_bytes, spread.stride_bytes),
                None => (data.bytes.len(), usize::MAX, 0),
            };
            places.push(Place {
                start: Address { region: device.alloc(bytes)?, offset: 0 },
                row_bytes,
                stride_bytes,
            });
        }
        let dispatches = spread.map_or(&case.dispatches, |spread| &spread.dispatches);
        let executable = device.load(dispatches, &Vec::from_iter(places.iter().map(|place| place.start)))?;
        Ok(Self { executable, places })
    }

    fn write(&self, device: &mut dyn Device, contents: &Contents) -> Result<()> {
        let places = self.places.iter().zip(contents);
        let mut rows = places.flat_map(|(place, bytes)| place.rows().zip(bytes.chunks(place.row_bytes)));
        rows.try_for_each(|(to, bytes)| device.write(to, bytes))
    }

    fn run(&self, device: &mut dyn Device, contents: &Contents) -> Result<Contents> {
        self.write(device, contents)?;
        device.run(self.executable)?;
        let mut results: Contents = contents.iter().map(|bytes| vec![0; bytes.len()]).collect();
        let places = self.places.iter().zip(&mut results);
        let rows = places.flat_map(|(place, bytes)| place.rows().zip(bytes.chunks_mut(place.row_bytes)));
        device.read(&mut Vec::from_iter(rows))?;
        Ok(results)
    }
}

impl Case {
    /// Loads it once, and gives the results of a run on each of `inputs`.
    pub(super) fn run_on_each(
        &self,
        device: &mut dyn Device,
        spread: Option<&Spread>,
        inputs: &[&Contents],
    ) -> Result<Vec<Contents>> {
        let loaded = Loaded::new(device, self, spread)?;
        let results = inputs.iter().map(|contents| loaded.run(device, contents)).collect();
        device.unload(loaded.executable);
        loaded.places.iter().for_each(|place| device.free(place.start.region));
        results
    }
}

#[cfg(test)]
impl Case {
    pub fn load(&self, device: &mut dyn Device) -> Result<(ExecutableId, Vec<Address>)> {
        let loaded = Loaded::new(device, self, None)?;
        loaded.write(device, &self.contents())?;
        Ok((loaded.executable, loaded.places.iter().map(|place| place.start).collect()))
    }

    /// What each buffer holds after one run.
    pub fn run(&self, device: &mut dyn Device) -> Result<Contents> {
        Ok(self.run_on_each(device, None, &[&self.contents()])?.remove(0))
    }

    /// The first element that the device gets wrong, in words.
    pub fn mismatch(&self, device: &mut dyn Device) -> Result<Option<String>> {
        Ok(self.compare(&self.run(device)?, &self.run(&mut crate::backend::reference::Reference::default())?))
    }
}
