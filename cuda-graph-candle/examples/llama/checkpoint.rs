//! A checkpoint's files, from a folder or from the Hugging Face hub.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use hf_hub::{HFClientSync, HFRepositorySync, RepoTypeModel};
use serde_json::Value;
use tokenizers::Tokenizer;

pub const DEFAULT: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// How the file starts that Git leaves in the place of a large one.
const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub enum Checkpoint {
    Folder(PathBuf),
    Hub(Box<HFRepositorySync<RepoTypeModel>>),
}

impl Checkpoint {
    pub fn open(name: &str) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self::Folder(name.into()));
        }
        let (owner, model) = hf_hub::split_id(name);
        ensure!(
            !name.starts_with(['/', '.']) && !model.is_empty() && !model.contains('/'),
            "`{name}` is neither a folder nor the name of a model on the hub, such as {DEFAULT}"
        );
        Ok(Self::Hub(Box::new(HFClientSync::new()?.model(owner, model))))
    }

    fn file(&self, name: &str) -> Result<PathBuf> {
        match self {
            Self::Folder(folder) => {
                let path = folder.join(name);
                ensure!(path.is_file(), "{} has no {name}", folder.display());
                let mut start = Vec::new();
                File::open(&path)?.take(LFS_POINTER.len() as u64).read_to_end(&mut start)?;
                ensure!(
                    start != LFS_POINTER,
                    "{} is a Git LFS pointer; run `git lfs pull` in its folder",
                    path.display()
                );
                Ok(path)
            }
            Self::Hub(repo) => (repo.download_file().filename(name).send())
                .map_err(|error| anyhow!("cannot download {name}: {error}")),
        }
    }

    pub fn text(&self, name: &str) -> Result<String> {
        let text =
            fs::read_to_string(self.file(name)?).with_context(|| format!("cannot read {name}"))?;
        Ok(text.trim_start_matches('\u{feff}').into())
    }

    fn json(&self, name: &str) -> Result<Value> {
        serde_json::from_str(&self.text(name)?).with_context(|| format!("cannot read {name}"))
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_bytes(self.text("tokenizer.json")?)
            .map_err(|error| anyhow!("cannot read tokenizer.json: {error}"))
    }

    /// Either file can name one or several, and the second is optional.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        let files =
            [self.json("config.json")?, self.json("generation_config.json").unwrap_or_default()];
        let tokens = files.iter().flat_map(|file| match &file["eos_token_id"] {
            Value::Array(tokens) => tokens.as_slice(),
            token => std::slice::from_ref(token),
        });
        Ok(tokens.filter_map(|token| token.as_u64()?.try_into().ok()).collect())
    }

    fn weight_files(&self) -> Result<Vec<PathBuf>> {
        self.file("model.safetensors").map(|file| vec![file]).or_else(|no_single_file| {
            let index = self.json("model.safetensors.index.json").context(no_single_file)?;
            let map = index["weight_map"].as_object().context("the index has no `weight_map`")?;
            let shards = BTreeSet::from_iter(map.values().filter_map(Value::as_str));
            shards.into_iter().map(|shard| self.file(shard)).collect()
        })
    }

    pub fn weights(&self, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
        let mut tensors = HashMap::new();
        for file in self.weight_files()? {
            let shard = candle_core::safetensors::load(&file, device)
                .with_context(|| format!("cannot load {}", file.display()))?;
            for (name, tensor) in shard {
                tensors.insert(name, tensor.to_dtype(dtype)?);
            }
        }
        Ok(VarBuilder::from_tensors(tensors, dtype, device))
    }
}
