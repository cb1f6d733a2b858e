package harness

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
)

const victimVar = "HARNESS_VICTIM"

func TestNothingOutlivesAKilledTestBinary(t *testing.T) {
	if os.Getenv(victimVar) != "" {
		// The paused child holds a port open, which shows whether it lives.
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		Must(t, err)
		socket, err := listener.File()
		Must(t, err)
		cmd := exec.Command("sh", "-c", "trap '' HUP; echo ready; exec sleep 600")
		cmd.ExtraFiles = []*os.File{socket}
		child := StartCommand(t, cmd)
		child.Await("ready")
		child.Pause()
		fmt.Println("holding", listener.Addr(), thisRun(t).folder)
		child.Wait()
		return
	}
	self, err := os.Executable()
	Must(t, err)
	cmd := exec.Command(self, "-test.run=^"+t.Name()+"$")
	cmd.Env = []string{victimVar + "=1"}
	victim := StartCommand(t, cmd)
	held := victim.Await(`holding (\S+) (.+)\n`)
	victim.Kill()

	Eventually(t, func() error {
		if _, err := os.Stat(held[2]); !errors.Is(err, os.ErrNotExist) {
			return errors.New("the folder is still there")
		}
		conn, err := net.Dial("tcp", held[1])
		if err == nil {
			conn.Close()
		}
		if !errors.Is(err, syscall.ECONNREFUSED) {
			return errors.New("the child still runs")
		}
		return nil
	})
}
