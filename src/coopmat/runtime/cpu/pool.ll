; The threads' side of pool.py, which fills in the names that start with a dollar sign and lays out these types.
;
; The gate holds the job's number in its high half, and how many threads are in the job in its low half. A worker
; may enter only while that count is above zero, so the caller never waits for one that is still waking up.
; Bit 31 says that the caller sleeps. Only then is `done` used: a caller that took it after spinning could get there
; ahead of the last worker's release, and would pay for a sleep and a wake-up on a job that is already over.
;
; With `nounwind` there are no unwind tables, which on Windows would have to lie near the code.

%Pool = type { i64, [15 x i64], i64, [15 x i64], ptr, ptr, i64, i64, ptr, i64, ptr, ptr }
;              gate             claimed          entry, arguments, workgroups, threads, scratch, pitch, done, seats
%Seat = type { i64, ptr, ptr, i64, [12 x i64] }
;              asleep, bell, pool, number
%Job = type { ptr, ptr, i64, i64 }
;             entry, arguments, workgroups, threads

declare i32 @acquire(ptr, i32)
declare void @release(ptr)
declare void @$pause_function($pause_type)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)

; Wakes this thread's share of the sleepers. They form a tree, so that no one thread makes all the system calls.
define internal void @wake(ptr %pool, i64 %number, i64 %threads) nounwind {
entry:
  %seats.at = getelementptr %Pool, ptr %pool, i32 0, i32 11
  %seats = load ptr, ptr %seats.at
  %base = mul i64 %number, $fan_out
  br label %next
next:
  %previous = phi i64 [%base, %entry], [%child, %look], [%child, %ring]
  %child = add i64 %previous, 1
  %rank = sub i64 %previous, %base
  %mine = icmp ult i64 %rank, $fan_out
  %wanted = icmp ult i64 %child, %threads
  %more = and i1 %mine, %wanted
  br i1 %more, label %look, label %done
look:
  %seat = getelementptr %Seat, ptr %seats, i64 %child
  %state = atomicrmw xchg ptr %seat, i64 0 seq_cst
  %asleep = icmp ne i64 %state, 0
  br i1 %asleep, label %ring, label %next
ring:
  %bell.at = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %bell = load ptr, ptr %bell.at
  call void @release(ptr %bell)
  br label %next
done:
  ret void
}

; Runs ever smaller shares of the job until none is left, and leaves it. Tells whether to wake the caller.
define internal i1 @work(ptr %pool, i64 %number) nounwind {
entry:
  %claimed.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %kernel.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %arguments.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %workgroups.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %threads.at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %scratch.at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %pitch.at = getelementptr %Pool, ptr %pool, i32 0, i32 9
  %kernel = load ptr, ptr %kernel.at
  %arguments = load ptr, ptr %arguments.at
  %workgroups = load i64, ptr %workgroups.at
  %threads = load i64, ptr %threads.at
  %all = load ptr, ptr %scratch.at
  %pitch = load i64, ptr %pitch.at
  %offset = mul i64 %number, %pitch
  %scratch = getelementptr i8, ptr %all, i64 %offset
  %shares = mul i64 %threads, $shares_per_thread
  call void @wake(ptr %pool, i64 %number, i64 %threads)
  %invited = icmp ult i64 %number, %threads
  br i1 %invited, label %claim, label %leave
claim:
  %seen = phi i64 [0, %entry], [%last, %run]
  %left = sub i64 %workgroups, %seen
  %fraction = udiv i64 %left, %shares
  %share = call i64 @llvm.umax.i64(i64 %fraction, i64 1)
  %first = atomicrmw add ptr %claimed.at, i64 %share monotonic
  %any = icmp ult i64 %first, %workgroups
  br i1 %any, label %run, label %leave
run:
  %end = add i64 %first, %share
  %last = call i64 @llvm.umin.i64(i64 %end, i64 %workgroups)
  call void %kernel(ptr %arguments, ptr %scratch, i64 %first, i64 %last)
  br label %claim
leave:
  %gate = atomicrmw sub ptr %pool, i64 1 seq_cst
  %inside = trunc i64 %gate to i32
  %awaited = icmp eq i32 %inside, u0x80000001
  ret i1 %awaited
}

; The caller's side: opens the gate, works, and waits for those who came in.
define void @run(ptr %pool, ptr %kernel, ptr %arguments, i64 %workgroups, i64 %threads, ptr %scratch, i64 %pitch) nounwind {
entry:
  %claimed.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %kernel.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %arguments.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %workgroups.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %threads.at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %scratch.at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %pitch.at = getelementptr %Pool, ptr %pool, i32 0, i32 9
  store i64 0, ptr %claimed.at
  store ptr %kernel, ptr %kernel.at
  store ptr %arguments, ptr %arguments.at
  store i64 %workgroups, ptr %workgroups.at
  store i64 %threads, ptr %threads.at
  store ptr %scratch, ptr %scratch.at
  store i64 %pitch, ptr %pitch.at
  %closed = atomicrmw add ptr %pool, i64 u0x100000001 seq_cst
  call i1 @work(ptr %pool, i64 0)
  br label %watch
watch:
  %spins = phi i32 [0, %entry], [%spins.next, %spin]
  %gate = load atomic i64, ptr %pool acquire, align 8
  %inside = trunc i64 %gate to i32
  %busy = icmp ne i32 %inside, 0
  br i1 %busy, label %spin, label %finished
spin:
  call void @$pause_function($pause_argument)
  %spins.next = add i32 %spins, 1
  %patient = icmp ult i32 %spins, $spins
  br i1 %patient, label %watch, label %doze
doze:
  %latest.gate = atomicrmw add ptr %pool, i64 u0x80000000 seq_cst
  %latest = trunc i64 %latest.gate to i32
  %still = icmp ne i32 %latest, 0
  br i1 %still, label %sleep, label %rise
sleep:
  %done.at = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %done = load ptr, ptr %done.at
  %acquired = call i32 @acquire(ptr %done, i32 1)
  br label %rise
rise:
  %empty = atomicrmw sub ptr %pool, i64 u0x80000000 seq_cst
  br label %finished
finished:
  ret void
}

; Runs one or more jobs in turn. Each follows the last so closely that the workers are still watching the gate.
define void @run_all(ptr %pool, ptr %jobs, i64 %count, ptr %scratch, i64 %pitch) nounwind {
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%following, %ended]
  %job.at = getelementptr %Job, ptr %jobs, i64 %number
  %job = load %Job, ptr %job.at
  %kernel = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  %workgroups = extractvalue %Job %job, 2
  %threads = extractvalue %Job %job, 3
  %lone = icmp eq i64 %threads, 1
  br i1 %lone, label %alone, label %together
alone:
  call void %kernel(ptr %arguments, ptr %scratch, i64 0, i64 %workgroups)
  br label %ended
together:
  call void @run(ptr %pool, ptr %kernel, ptr %arguments, i64 %workgroups, i64 %threads, ptr %scratch, i64 %pitch) #0
  br label %ended
ended:
  %following = add i64 %number, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %next, label %finished
finished:
  ret void
}

; A worker's whole life: it watches the gate for a while after each job, and then sleeps until its bell rings.
define void @serve(ptr %seat) nounwind {
entry:
  %bell.at = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %pool.at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  %number.at = getelementptr %Seat, ptr %seat, i32 0, i32 3
  %bell = load ptr, ptr %bell.at
  %pool = load ptr, ptr %pool.at
  %number = load i64, ptr %number.at
  %done.at = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %done = load ptr, ptr %done.at
  br label %idle
idle:
  %known = phi i64 [0, %entry], [%job, %news], [%job, %entered], [%job, %report], [%known, %doze.off], [%known, %sleep]
  br label %watch
watch:
  %spins = phi i32 [0, %idle], [%spins.next, %spin], [%spins, %knock]
  %gate = load atomic i64, ptr %pool monotonic, align 8
  %job = lshr i64 %gate, 32
  %same = icmp eq i64 %job, %known
  br i1 %same, label %spin, label %news
spin:
  call void @$pause_function($pause_argument)
  %spins.next = add i32 %spins, 1
  %patient = icmp ult i32 %spins, $spins
  br i1 %patient, label %watch, label %doze
doze:
  store atomic i64 1, ptr %seat seq_cst, align 8
  %latest.gate = load atomic i64, ptr %pool seq_cst, align 8
  %latest = lshr i64 %latest.gate, 32
  %quiet = icmp eq i64 %latest, %known
  br i1 %quiet, label %sleep, label %doze.off
doze.off:  ; A job came meanwhile. If someone has seen us asleep, the bell rings, and must be answered.
  %state = atomicrmw xchg ptr %seat, i64 0 seq_cst
  %unseen = icmp ne i64 %state, 0
  br i1 %unseen, label %idle, label %sleep
sleep:
  %acquired = call i32 @acquire(ptr %bell, i32 1)
  br label %idle
news:
  %inside = trunc i64 %gate to i31
  %open = icmp ne i31 %inside, 0
  br i1 %open, label %knock, label %idle
knock:
  %joined = add i64 %gate, 1
  %outcome = cmpxchg ptr %pool, i64 %gate, i64 %joined seq_cst monotonic
  %admitted = extractvalue { i64, i1 } %outcome, 1
  br i1 %admitted, label %entered, label %watch
entered:
  %awaited = call i1 @work(ptr %pool, i64 %number)
  br i1 %awaited, label %report, label %idle
report:
  call void @release(ptr %done)
  br label %idle
}

attributes #0 = { alwaysinline }
