package process_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay/internal/testbed/process"
)

// TestMain doubles as the parent that the test kills.
func TestMain(m *testing.M) {
	if os.Getenv("PLAY_PARENT") == "" {
		os.Exit(m.Run())
	}
	dir, remove, err := process.TempDir("belay-process-")
	if err != nil {
		panic(err)
	}
	defer remove()
	child, err := process.Start(os.Stdout, nil, "sleep", "600")
	if err != nil {
		panic(err)
	}
	fmt.Println(dir)
	_ = child.Wait()
}

func TestNothingOutlivesItsParent(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			// The child inherits the pipe, so its end shows that the child is gone.
			output, theirs, err := os.Pipe()
			if err != nil {
				t.Fatal(err)
			}
			defer output.Close()
			parent := exec.Command(os.Args[0])
			parent.Env, parent.Stdout = append(os.Environ(), "PLAY_PARENT=1"), theirs
			if err := parent.Start(); err != nil {
				t.Fatal(err)
			}
			_ = theirs.Close()
			_ = output.SetReadDeadline(time.Now().Add(time.Minute))
			line, _ := bufio.NewReader(output).ReadString('\n')
			dir := strings.TrimSpace(line)
			if _, err := os.Stat(dir); err != nil {
				t.Error(err)
			}

			_ = parent.Process.Signal(signal)
			_ = parent.Wait()
			if _, err := io.ReadAll(output); err != nil {
				t.Errorf("the child lives on: %v", err)
			}
			if err := wait.PollUntilContextTimeout(t.Context(), 50*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
				_, err := os.Stat(dir)
				return os.IsNotExist(err), nil
			}); err != nil {
				t.Errorf("%s is still there", dir)
			}
		})
	}
}
