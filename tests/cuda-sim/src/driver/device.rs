//! Initialization, errors, devices and contexts.

use std::ffi::{CStr, c_char};

use super::call;
use crate::abi::{Handle, Out};
use crate::knobs::KNOBS;
use crate::status::{Code, describe, require};
use crate::world::{CONTEXTS, World};

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> u32 {
    call("cuInit", |mut world| {
        require!(flags == 0, InvalidValue, "the flags must be 0");
        world.initialize();
        if world.devices.is_empty() { Err(Code::NoDevice.quietly()) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> u32 {
    call("cuDriverGetVersion", |_| version.set(KNOBS.driver_version))
}

/// The driver's private interfaces. NVRTC asks for them to use the driver's cache, and does without.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(_table: Handle, _id: Handle) -> u32 {
    Code::NotSupported as u32
}

fn give_text(name: &str, text: Option<&'static CStr>, out: Out<*const c_char>) -> u32 {
    call(name, |_| {
        out.set(text.map_or(std::ptr::null(), CStr::as_ptr))?;
        text.map(drop).ok_or(Code::InvalidValue.quietly())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: u32, name: Out<*const c_char>) -> u32 {
    give_text("cuGetErrorName", describe(error).map(|(name, _)| name), name)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: u32, text: Out<*const c_char>) -> u32 {
    give_text("cuGetErrorString", describe(error).map(|(_, text)| text), text)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> u32 {
    call("cuDeviceGetCount", |world| {
        world.require_initialized()?;
        count.set(world.devices.len() as i32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> u32 {
    call("cuDeviceGet", |world| device.set(world.ordinal(ordinal)? as i32))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) -> u32 {
    call("cuDeviceGetName", |world| {
        world.ordinal(device)?;
        require!(!name.is_null() && room > 0, InvalidValue, "there is no room for the name");
        let mut text = b"Simulated GPU".to_vec();
        text.truncate(room as usize - 1);
        text.push(0);
        // SAFETY: the caller has `room` bytes at `name`, and the text is no longer.
        unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> u32 {
    call("cuDeviceTotalMem", |world| {
        world.ordinal(device)?;
        bytes.set(KNOBS.total_memory)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) -> u32 {
    call("cuDeviceGetAttribute", |world| {
        world.ordinal(device)?;
        let shared = KNOBS.shared_memory_opt_in() as i32;
        value.set(match attribute {
            1..=3 => 1024,            // MAX_THREADS_PER_BLOCK, MAX_BLOCK_DIM_X and _Y
            4 => 64,                  // MAX_BLOCK_DIM_Z
            5 => i32::MAX,            // MAX_GRID_DIM_X
            6 | 7 => 65535,           // MAX_GRID_DIM_Y and _Z
            8 => 48 << 10,            // MAX_SHARED_MEMORY_PER_BLOCK
            10 => 32,                 // WARP_SIZE
            12 | 82 => 65536,         // MAX_REGISTERS_PER_BLOCK and _MULTIPROCESSOR
            16 => 4,                  // MULTIPROCESSOR_COUNT: few, so that grids sized by it stay cheap
            17 | 18 | 20 => 0,        // KERNEL_EXEC_TIMEOUT, INTEGRATED, COMPUTE_MODE
            31 | 41 => 1,             // CONCURRENT_KERNELS, UNIFIED_ADDRESSING
            33 => device + 1,         // PCI_BUS_ID
            34 | 50 => 0,             // PCI_DEVICE_ID, PCI_DOMAIN_ID
            75 => KNOBS.capability.0, // COMPUTE_CAPABILITY_MAJOR
            76 => KNOBS.capability.1, // COMPUTE_CAPABILITY_MINOR
            81 => shared + 1024,      // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
            97 => shared,             // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            115 => 0,                 // MEMORY_POOLS_SUPPORTED
            _ => return Err(Code::NotSupported.because(format!("attribute {attribute} is not modelled"))),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> u32 {
    call("cuDevicePrimaryCtxRetain", |mut world| {
        let device = world.ordinal(device)?;
        context.set(world.devices[device].context)?;
        world.devices[device].retained += 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> u32 {
    call("cuDevicePrimaryCtxRelease", |mut world| {
        let device = world.ordinal(device)?;
        require!(world.devices[device].retained > 0, InvalidContext, "the context is not retained");
        if world.devices[device].retained == 1 {
            let work = world.all_work(device);
            world = World::complete(world, &work);
        }
        world.devices[device].retained -= 1;
        if world.devices[device].retained == 0 {
            world.reset(device);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> u32 {
    call("cuCtxSetCurrent", |world| {
        world.require_initialized()?;
        if context != 0 {
            world.device_of(context)?;
        }
        CONTEXTS.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((context != 0).then_some(context));
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> u32 {
    call("cuCtxGetCurrent", |world| {
        world.require_initialized()?;
        context.set(CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> u32 {
    call("cuCtxPushCurrent", |world| {
        world.device_of(context)?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> u32 {
    call("cuCtxPopCurrent", |_| {
        let popped = CONTEXTS.with_borrow_mut(Vec::pop);
        let popped = popped.ok_or_else(|| Code::InvalidContext.because("this thread has no current context"))?;
        // The pointer may be null.
        context.set(popped).or(Ok(()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<i32>) -> u32 {
    call("cuCtxGetDevice", |world| device.set(world.current_device()? as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> u32 {
    call("cuCtxSynchronize", |mut world| {
        let device = world.current()?;
        world.forbid_if_device_captures(device)?;
        world.forbid_during_capture()?;
        let work = world.all_work(device);
        World::synchronize(world, (device, work))
    })
}
