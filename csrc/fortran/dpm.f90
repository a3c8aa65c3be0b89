! dpm for Fortran: the calls of dpm.h for a program that names its data. It works beside mpi_f08,
! `use mpi` and mpif.h. Compiled modules do not pass between compilers, so build this file with the
! program. It is Fortran 2018.
module dpm
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: int8, int16, int32, int64, real32, real64
  use mpi_f08, only: MPI_Comm, MPI_Initialized
  implicit none
  private
  public :: dpm_start, dpm_finish, dpm_enter, dpm_step, dpm_done
  public :: dpm_keep, dpm_keep_array, dpm_keep_rows, dpm_keep_items, dpm_count_rows
  public :: dpm_running_job, dpm_job_resize

  integer, parameter :: most_axes = 16, longest_name = 200

  type, bind(c) :: variable
    type(c_ptr) :: data
    integer(c_int64_t) :: item_bytes, kind, is_contiguous, rank, extents(most_axes)
  end type

  ! dpm_enter(comm) is true if this process is to set up and compute on comm.
  interface dpm_enter
    module procedure enter_handle, enter_comm
  end interface

  ! dpm_step(step, steps) sets the step, from 0, and is true if that is to be computed.
  interface dpm_step
    module procedure step_32_32, step_32_64, step_64_32, step_64_64
  end interface

  ! call dpm_keep(name, x) for a scalar or an array that is equal on all members.
  interface dpm_keep
    module procedure keep_int8, keep_int16, keep_int32, keep_int64
    module procedure keep_real32, keep_real64, keep_complex32, keep_complex64
    module procedure keep_logical, keep_bool, keep_text
  end interface

  ! call dpm_keep_array(name, u, global, first, halo) for this member's box of an array, with its
  ! ghosts. The last three are lists of integers. `first` counts from 1, and `halo` is optional.
  interface dpm_keep_array
    module procedure array_int8, array_int16, array_int32, array_int64
    module procedure array_real32, array_real64, array_complex32, array_complex64
    module procedure array_logical, array_bool, array_text
  end interface

  ! call dpm_keep_rows(name, x) for rows such as particles, which the last axis of x counts.
  interface dpm_keep_rows
    module procedure rows_int8, rows_int16, rows_int32, rows_int64
    module procedure rows_real32, rows_real64, rows_complex32, rows_complex64
    module procedure rows_logical, rows_bool, rows_text
  end interface

  ! call dpm_keep_items(name, x, ids, owned, offsets) for data by global id, with a row of x for each
  ! id, or with those from offsets(i) up to offsets(i + 1). The last two are optional.
  interface dpm_keep_items
    module procedure items_int8, items_int16, items_int32, items_int64
    module procedure items_real32, items_real64, items_complex32, items_complex64
    module procedure items_logical, items_bool, items_text
  end interface

  ! dpm_count_rows(name, count) is the number of rows for which dpm_keep_rows now needs room.
  interface dpm_count_rows
    module procedure count_rows_32, count_rows_64
  end interface

  interface
    type(c_ptr) function dpm_running_job() bind(c)
      import
    end function

    integer(c_int) function dpm_job_resize(job, size, wait) bind(c)
      import
      type(c_ptr), value :: job
      integer(c_int), value :: size, wait
    end function

    integer(c_int) function c_start() bind(c, name='dpm_fortran_start')
      import
    end function

    ! In place of MPI_Finalize. It returns only in the members that have completed the loop. It ends
    ! any other process, with dpm's exit status.
    subroutine dpm_finish() bind(c, name='dpm_fortran_finish')
    end subroutine

    integer(c_int) function c_enter(handle) bind(c, name='dpm_fortran_enter')
      import
      integer(c_int), intent(out) :: handle
    end function

    integer(c_int) function c_step(step, steps) bind(c, name='dpm_step')
      import
      integer(c_int64_t), intent(out) :: step
      integer(c_int64_t), value :: steps
    end function

    integer(c_int) function c_done() bind(c, name='dpm_done')
      import
    end function

    integer(c_int64_t) function c_count_rows(name, count) bind(c, name='dpm_count_rows')
      import
      character(kind=c_char), intent(in) :: name(*)
      integer(c_int64_t), value :: count
    end function

    subroutine c_keep(name, given, is_rows) bind(c, name='dpm_fortran_keep')
      import
      character(kind=c_char), intent(in) :: name(*)
      type(variable), intent(in) :: given
      integer(c_int), value :: is_rows
    end subroutine

    subroutine c_keep_items(name, given, ids, owned, offsets) bind(c, name='dpm_fortran_keep_items')
      import
      character(kind=c_char), intent(in) :: name(*)
      type(variable), intent(in) :: given, ids, offsets
      integer(c_int64_t), value :: owned
    end subroutine

    subroutine c_keep_array(name, given, lists) bind(c, name='dpm_fortran_keep_array')
      import
      character(kind=c_char), intent(in) :: name(*)
      type(variable), intent(in) :: given
      integer(c_int64_t), intent(in) :: lists(0:most_axes, 3)
    end subroutine
  end interface

contains

  ! In place of MPI_Init.
  subroutine dpm_start()
    logical :: is_initialised
    ! The call also keeps the linker from dropping MPI's bindings, for which dpm has stand-ins.
    if (c_start() == 0) call MPI_Initialized(is_initialised)
  end subroutine

  logical function dpm_done()
    dpm_done = c_done() /= 0
  end function

  logical function enter_handle(comm)
    integer, intent(out) :: comm
    integer(c_int) :: handle
    enter_handle = c_enter(handle) /= 0
    comm = handle
  end function

  logical function enter_comm(comm)
    type(MPI_Comm), intent(out) :: comm
    enter_comm = enter_handle(comm%MPI_VAL)
  end function

  logical function step_64_64(step, steps)
    integer(int64), intent(out) :: step
    integer(int64), intent(in) :: steps
    step_64_64 = c_step(step, steps) /= 0
  end function

  logical function step_64_32(step, steps)
    integer(int64), intent(out) :: step
    integer(int32), intent(in) :: steps
    step_64_32 = step_64_64(step, int(steps, int64))
  end function

  logical function step_32_64(step, steps)
    integer(int32), intent(out) :: step
    integer(int64), intent(in) :: steps
    integer(int64) :: wide
    step_32_64 = step_64_64(wide, steps)
    if (wide > huge(step)) error stop 'dpm: the step is too large for its variable'
    step = int(wide, int32)
  end function

  logical function step_32_32(step, steps)
    integer(int32), intent(out) :: step
    integer(int32), intent(in) :: steps
    step_32_32 = step_32_64(step, int(steps, int64))
  end function

  integer(int64) function count_rows_64(name, count)
    character(*), intent(in) :: name
    integer(int64), intent(in) :: count
    character(longest_name + 2, c_char) :: text
    call terminate(name, text)
    count_rows_64 = c_count_rows(text, count)
  end function

  integer(int32) function count_rows_32(name, count)
    character(*), intent(in) :: name
    integer(int32), intent(in) :: count
    count_rows_32 = int(count_rows_64(name, int(count, int64)), int32)
  end function

  ! A name that is too long keeps one letter too many, so that the library refuses it.
  subroutine terminate(name, text)
    character(*), intent(in) :: name
    character(longest_name + 2, c_char), intent(out) :: text
    integer :: length
    length = min(len_trim(name), longest_name + 1)
    text(:length) = name
    text(length + 1:length + 1) = c_null_char
  end subroutine

  ! `kind` is a letter, as in NumPy's dtypes.
  type(variable) function describe(kind, bits, extents, is_whole, address) result(it)
    character, intent(in) :: kind
    integer, intent(in) :: bits
    integer(int64), intent(in) :: extents(:)
    logical, intent(in) :: is_whole
    type(c_ptr), intent(in) :: address
    it%data = address
    it%item_bytes = bits / 8
    it%kind = iachar(kind)
    it%is_contiguous = merge(1, 0, is_whole .or. any(extents == 0))
    it%rank = size(extents)
    it%extents(:size(extents)) = extents
  end function

  subroutine keep(name, given, is_rows)
    character(*), intent(in) :: name
    type(variable), intent(in) :: given
    integer, intent(in) :: is_rows
    character(longest_name + 2, c_char) :: text
    call terminate(name, text)
    call c_keep(text, given, int(is_rows, c_int))
  end subroutine

  ! The list begins with its length, which is -1 unless the numbers are integers.
  subroutine make_list(numbers, list)
    class(*), intent(in) :: numbers(:)
    integer(c_int64_t), intent(out) :: list(0:most_axes)
    list(0) = min(size(numbers), most_axes)
    select type (numbers)
    type is (integer(int32))
      list(1:list(0)) = numbers(:list(0))
    type is (integer(int64))
      list(1:list(0)) = numbers(:list(0))
    class default
      list(0) = -1
    end select
  end subroutine

  subroutine keep_array(name, given, global, first, halo)
    character(*), intent(in) :: name
    type(variable), intent(in) :: given
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    character(longest_name + 2, c_char) :: text
    integer(c_int64_t) :: lists(0:most_axes, 3)
    call terminate(name, text)
    call make_list(global, lists(:, 1))
    call make_list(first, lists(:, 2))
    lists(0, 3) = 0
    if (present(halo)) call make_list(halo, lists(:, 3))
    call c_keep_array(text, given, lists)
  end subroutine

  ! Its kind is 0 unless the numbers are integers.
  type(variable) function describe_integers(numbers) result(it)
    class(*), intent(in), target :: numbers(:)
    select type (numbers)
    type is (integer(int32))
      it = describe('i', 32, shape(numbers, int64), is_contiguous(numbers), c_loc(numbers))
    type is (integer(int64))
      it = describe('i', 64, shape(numbers, int64), is_contiguous(numbers), c_loc(numbers))
    class default
      it = describe(achar(0), 0, shape(numbers, int64), .false., c_null_ptr)
    end select
  end function

  ! dpm_step reads the ids and offsets, so their intent keeps callers from passing expressions.
  subroutine keep_items(name, given, ids, owned, offsets)
    character(*), intent(in) :: name
    type(variable), intent(in) :: given
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    character(longest_name + 2, c_char) :: text
    type(variable) :: starts
    integer(c_int64_t) :: count
    count = size(ids, kind=int64)
    if (present(owned)) then
      select type (owned)
      type is (integer(int32))
        count = owned
      type is (integer(int64))
        count = owned
      class default
        count = -1
      end select
    end if
    starts = variable(c_null_ptr, 0, 0, 0, 0, 0)
    if (present(offsets)) starts = describe_integers(offsets)
    call terminate(name, text)
    call c_keep_items(text, given, describe_integers(ids), count, starts)
  end subroutine

  ! The rest is the same four subroutines for each type.

  subroutine keep_int8(name, x)
    character(*), intent(in) :: name
    integer(int8), intent(inout), target :: x(..)
    call keep(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_int8(name, x)
    character(*), intent(in) :: name
    integer(int8), intent(inout), target :: x(..)
    call keep(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_int8(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    integer(int8), intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_int8(name, x, global, first, halo)
    character(*), intent(in) :: name
    integer(int8), intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine

  subroutine keep_int16(name, x)
    character(*), intent(in) :: name
    integer(int16), intent(inout), target :: x(..)
    call keep(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_int16(name, x)
    character(*), intent(in) :: name
    integer(int16), intent(inout), target :: x(..)
    call keep(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_int16(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    integer(int16), intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_int16(name, x, global, first, halo)
    character(*), intent(in) :: name
    integer(int16), intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine

  subroutine keep_int32(name, x)
    character(*), intent(in) :: name
    integer(int32), intent(inout), target :: x(..)
    call keep(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_int32(name, x)
    character(*), intent(in) :: name
    integer(int32), intent(inout), target :: x(..)
    call keep(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_int32(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    integer(int32), intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_int32(name, x, global, first, halo)
    character(*), intent(in) :: name
    integer(int32), intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine

  subroutine keep_int64(name, x)
    character(*), intent(in) :: name
    integer(int64), intent(inout), target :: x(..)
    call keep(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_int64(name, x)
    character(*), intent(in) :: name
    integer(int64), intent(inout), target :: x(..)
    call keep(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_int64(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    integer(int64), intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_int64(name, x, global, first, halo)
    character(*), intent(in) :: name
    integer(int64), intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine

  subroutine keep_real32(name, x)
    character(*), intent(in) :: name
    real(real32), intent(inout), target :: x(..)
    call keep(name, describe('f', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_real32(name, x)
    character(*), intent(in) :: name
    real(real32), intent(inout), target :: x(..)
    call keep(name, describe('f', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_real32(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    real(real32), intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('f', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_real32(name, x, global, first, halo)
    character(*), intent(in) :: name
    real(real32), intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('f', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine

  subroutine keep_real64(name, x)
    character(*), intent(in) :: name
    real(real64), intent(inout), target :: x(..)
    call keep(name, describe('f', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_real64(name, x)
    character(*), intent(in) :: name
    real(real64), intent(inout), target :: x(..)
    call keep(name, describe('f', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_real64(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    real(real64), intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('f', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_real64(name, x, global, first, halo)
    character(*), intent(in) :: name
    real(real64), intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('f', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine

  subroutine keep_complex32(name, x)
    character(*), intent(in) :: name
    complex(real32), intent(inout), target :: x(..)
    call keep(name, describe('c', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_complex32(name, x)
    character(*), intent(in) :: name
    complex(real32), intent(inout), target :: x(..)
    call keep(name, describe('c', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_complex32(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    complex(real32), intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('c', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_complex32(name, x, global, first, halo)
    character(*), intent(in) :: name
    complex(real32), intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('c', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine

  subroutine keep_complex64(name, x)
    character(*), intent(in) :: name
    complex(real64), intent(inout), target :: x(..)
    call keep(name, describe('c', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_complex64(name, x)
    character(*), intent(in) :: name
    complex(real64), intent(inout), target :: x(..)
    call keep(name, describe('c', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_complex64(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    complex(real64), intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('c', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_complex64(name, x, global, first, halo)
    character(*), intent(in) :: name
    complex(real64), intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('c', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine

  subroutine keep_logical(name, x)
    character(*), intent(in) :: name
    logical, intent(inout), target :: x(..)
    call keep(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_logical(name, x)
    character(*), intent(in) :: name
    logical, intent(inout), target :: x(..)
    call keep(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_logical(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    logical, intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_logical(name, x, global, first, halo)
    character(*), intent(in) :: name
    logical, intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('i', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine

  subroutine keep_bool(name, x)
    character(*), intent(in) :: name
    logical(c_bool), intent(inout), target :: x(..)
    call keep(name, describe('b', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_bool(name, x)
    character(*), intent(in) :: name
    logical(c_bool), intent(inout), target :: x(..)
    call keep(name, describe('b', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_bool(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    logical(c_bool), intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('b', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_bool(name, x, global, first, halo)
    character(*), intent(in) :: name
    logical(c_bool), intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('b', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine

  subroutine keep_text(name, x)
    character(*), intent(in) :: name
    character(*), intent(inout), target :: x(..)
    call keep(name, describe('V', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 0)
  end subroutine

  subroutine rows_text(name, x)
    character(*), intent(in) :: name
    character(*), intent(inout), target :: x(..)
    call keep(name, describe('V', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), 1)
  end subroutine

  subroutine items_text(name, x, ids, owned, offsets)
    character(*), intent(in) :: name
    character(*), intent(inout), target :: x(..)
    class(*), intent(inout), target :: ids(:)
    class(*), intent(in), optional :: owned
    class(*), intent(inout), optional, target :: offsets(:)
    call keep_items(name, describe('V', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    ids, owned, offsets)
  end subroutine

  subroutine array_text(name, x, global, first, halo)
    character(*), intent(in) :: name
    character(*), intent(inout), target :: x(..)
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:)
    call keep_array(name, describe('V', storage_size(x), shape(x, int64), is_contiguous(x), c_loc(x)), &
                    global, first, halo)
  end subroutine
end module
