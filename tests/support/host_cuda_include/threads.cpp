// Runs a kernel's blocks one after another, and each block's threads as coroutines that take turns at barriers.
// Both go in a scrambled order, so that a kernel which relies on an order, or lacks a barrier, gives wrong values.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include "threads.h"

ThreadIndex threadIdx, blockIdx, gridDim;

namespace {

constexpr unsigned long STACK_BYTES = 256 << 10;
// A prime above any grid's size, so that multiplying by it permutes the indices.
constexpr unsigned long SCRAMBLE = 1000003;

char stacks[THREADS][STACK_BYTES];
// swapcontext makes a system call each time, so it only starts the threads, and longjmp switches them.
jmp_buf scheduler, threads[THREADS];
bool started, at_barrier;
void (*kernel)(const void*);
const void* parameter;
const char* fault;

void pause_thread() {
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

void resume_thread() {
    if (!_setjmp(scheduler)) _longjmp(threads[threadIdx.x], 1);
}

void thread_main() {
    for (;;) {
        pause_thread();
        kernel(parameter);
    }
}

void start_thread() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[threadIdx.x];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, thread_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs each thread up to its next barrier or its end, and gives the number that are at a barrier.
unsigned run_round(unsigned round) {
    unsigned waiting = 0;
    for (unsigned turn = 0; turn < THREADS; ++turn) {
        threadIdx.x = (turn + round) * SCRAMBLE % THREADS;
        at_barrier = false;
        resume_thread();
        waiting += at_barrier;
    }
    return waiting;
}

}  // namespace

extern "C" {

void __syncthreads() {
    at_barrier = true;
    pause_thread();
}

// Gives null, or what the kernel did wrong.
const char* launch(void (*function)(const void*), unsigned blocks, const void* bytes) {
    for (threadIdx.x = 0; !started && threadIdx.x < THREADS; ++threadIdx.x) start_thread();
    started = true;
    kernel = function, parameter = bytes, fault = nullptr, gridDim.x = blocks;
    for (unsigned turn = 0; turn < blocks; ++turn) {
        blockIdx.x = (blocks - 1 - turn) * SCRAMBLE % blocks;
        for (unsigned round = 0, waiting = THREADS; waiting; ++round) {
            waiting = run_round(round);
            if (waiting % THREADS) {
                started = false;
                return "some threads of a block skipped a barrier";
            }
        }
    }
    return fault;
}

// Code compiled with -fsanitize calls these; the launch then fails in place of the whole test run.
void __ubsan_handle_add_overflow() { fault = "signed overflow"; }
void __ubsan_handle_sub_overflow() { fault = "signed overflow"; }
void __ubsan_handle_mul_overflow() { fault = "signed overflow"; }
void __ubsan_handle_negate_overflow() { fault = "signed overflow"; }
void __ubsan_handle_divrem_overflow() { fault = "signed overflow"; }
void __ubsan_handle_float_cast_overflow() { fault = "a float out of an integer's range"; }
void __ubsan_handle_type_mismatch_v1() { fault = "a misaligned address"; }
}
