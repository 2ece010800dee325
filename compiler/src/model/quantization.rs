//! The `quantization_config` of a checkpoint that is already quantized.

use ftc_ir::Result;
use ftc_ir::op::{Codebook, Scheme};
use serde_json::Value;

use super::{Config, Wrapper};

/// A config does not give the block, which only the tensors tell. transformers always uses this one.
const BLOCK: usize = 64;

impl Config {
    /// The checkpoint's 4-bit format, and the modules that it holds as floats.
    pub(crate) fn quantization(&self) -> Result<Option<(Scheme, Vec<String>)>> {
        let Some(settings) = self.table("quantization_config")? else { return Ok(None) };
        let refusal = |what: &str| {
            let remedy = "use the unquantized model with `quantize: Nf4()`, or a 4-bit checkpoint of bitsandbytes";
            Err(self.fault(format!("ftc cannot read a checkpoint that is quantized {what}"), remedy))
        };
        // Its weights are decoded as they load, so it plans as a checkpoint of floats does.
        if settings.text("quant_method")? == Some("fp8") {
            let format = settings.text("fmt")?.unwrap_or("e4m3");
            return if format == "e4m3" { Ok(None) } else { refusal(&format!("as `{format}`")) };
        }
        // The first releases that saved such checkpoints knew no other method, and named none.
        match settings.text("quant_method")?.unwrap_or("bitsandbytes") {
            "bitsandbytes" if settings.is_on("load_in_8bit")? => return refusal("to 8 bits (`load_in_8bit`)"),
            "bitsandbytes" if settings.is_on("load_in_4bit")? => {}
            "bitsandbytes" => return refusal("without `load_in_4bit`"),
            // `transformers` reads only this family's experts so, whatever `modules_to_not_convert` lists.
            "mxfp4" if self.text("model_type")? == Some("gpt_oss") => return Ok(Some((Scheme::MXFP4, Vec::new()))),
            other => return refusal(&format!("by `{other}`")),
        }
        let codebook = match settings.text("bnb_4bit_quant_type")?.unwrap_or("fp4") {
            "nf4" => Codebook::Nf4,
            "fp4" => Codebook::Fp4,
            other => return refusal(&format!("as `{other}`")),
        };
        let names = |value: &Value| value.as_array()?.iter().map(|name| name.as_str().map(str::to_owned)).collect();
        let skip: Vec<String> = settings.read("llm_int8_skip_modules", "a list of names", names)?.unwrap_or_default();
        // Older versions of transformers had the checkpoint's names in memory too.
        let dialect = Wrapper::of(self)?.map(Wrapper::dialect).unwrap_or_default();
        let skip = skip.iter().map(|name| dialect.name_in_memory(name)).collect();
        Ok(Some((Scheme { codebook, block: BLOCK, double: settings.is_on("bnb_4bit_use_double_quant")? }, skip)))
    }
}
